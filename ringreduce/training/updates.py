"""Decides, the same on every rank, whether a window of gradients becomes an update."""

import logging

from ringreduce.core.arrays import Array
from ringreduce.core.checks import whole_number
from ringreduce.core.errors import MismatchError, RingReduceError
from ringreduce.core.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.ops import Average, Sum
from ringreduce.core.staging import Arithmetic
from ringreduce.training.averaging import census_detail, combine, take_census
from ringreduce.training.findings import Finding
from ringreduce.training.nonfinite import explain_nonfinite, is_finite
from ringreduce.training.parameters import Parameters
from ringreduce.training.replicas import explain_drift
from ringreduce.training.window import Window

_UPDATES_BETWEEN_CHECKS = 100
_MOST_SKIPS_IN_A_ROW = 100


class UpdatePolicy:
    def __init__(self, how: Arithmetic, skip_nonfinite: bool) -> None:
        self.how = how.checked()
        if self.how.op not in (Average, Sum):
            raise ValueError(f"gradients are combined by Average or Sum, not by {self.how.op.name}")
        self._skip_nonfinite = skip_nonfinite
        self._drift_reported = False
        self.restart(skipped_steps=0)

    def restart(self, skipped_steps: int) -> None:
        self.skipped_steps = skipped_steps
        self._skips_in_a_row = 0
        self._checked_at: int | None = None

    def checked_samples(self, samples: object) -> int:
        if self.how.op is Sum:
            raise ValueError("samples weights an average. Leave it out, or use op=Average.")
        return whole_number(samples, "samples")

    def gradients(
        self,
        group: Group,
        number: int,
        params: Parameters,
        window: Window,
        global_step: int,
        learning_rate: float | None,
    ) -> list[Array | None] | None:
        """Collective. Return the gradients to apply, or None if there is to be no update."""
        detail = census_detail(number, params, global_step)
        census = take_census(group, params, window, detail, self.check_due(group, global_step))
        if not census.used:
            return None
        if census.check_replicas:
            self.check_replicas(group, params, global_step, learning_rate)
        combined = combine(group, params, window, census, self.how)
        if self._skip_nonfinite:
            finite, own = list(map(is_finite, combined)), window.grads
            if fault := explain_nonfinite(
                group, params.keys, finite, lambda i: not own or is_finite(own[i])
            ):
                self.skip(group, global_step, fault)
                return None
        self.accept()
        return combined

    def accept(self) -> None:
        self._skips_in_a_row = 0

    def check_due(self, group: Group, global_step: int) -> bool:
        if group.roster.size == 1 or group.settings.replica_check == "off" or self._drift_reported:
            return False
        return self._checked_at is None or global_step - self._checked_at >= _UPDATES_BETWEEN_CHECKS

    def check_replicas(
        self, group: Group, params: Parameters, global_step: int, learning_rate: object
    ) -> None:
        if drift := explain_drift(group, params, learning_rate):
            message = f"The replicas are not equal at global step {global_step}. {drift.text}"
            if group.settings.replica_check == "raise":
                raise MismatchError(message)
            self._drift_reported = True
            if group.roster.rank == drift.reporter:
                logger.warning("%s", message)
        self._checked_at = global_step

    def skip(
        self, group: Group, global_step: int, fault: Finding, level: int = logging.WARNING
    ) -> None:
        self.skipped_steps += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise RingReduceError(
                f"{self._skips_in_a_row} updates in a row were skipped at global step "
                f"{global_step}; in the last, {fault.text}. Lower the learning rate or the loss "
                "scale, and check the data for NaN."
            )
        if group.roster.rank == fault.reporter:
            logger.log(level, "skipped an update at global step %d: %s", global_step, fault.text)
