"""Decides, the same on every rank, whether a window of gradients becomes an update."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ringreduce.core.checks import whole_number
from ringreduce.core.collectives.objects import gather_from_active
from ringreduce.core.errors import MismatchError, RingReduceError
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.ops import Adasum, Average, Sum
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import Terms
from ringreduce.training.adasum import refuse_with_adasum
from ringreduce.training.checks.findings import Diagnosis
from ringreduce.training.checks.nonfinite import explain_nonfinite, is_finite
from ringreduce.training.checks.replicas import Fingerprint, Schedule, explain_drift
from ringreduce.training.gradients.census import combine, take_census
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.gradients.window import Window

_MOST_SKIPS_IN_A_ROW = 100


class Update(NamedTuple):
    global_step: int  # before the update
    params: Parameters
    grads: list[Gradient | None]  # equal on all ranks
    check_replicas: bool
    rates_differ: bool


class UpdatePolicy:
    def __init__(self, how: Arithmetic, skip_nonfinite: bool, name: str | None = None) -> None:
        self.how = how.checked()
        if self.how.op not in (Average, Sum, Adasum):
            raise ValueError(
                f"gradients are combined by Average or Sum, or by Adasum, not by {self.how.op.name}"
            )
        refuse_with_adasum(self.how.op, skip_nonfinite=skip_nonfinite)
        self.skip_nonfinite = skip_nonfinite
        # It is lowered under a loss scale, which often overflows.
        self.skip_level = logging.WARNING
        self._name = name
        self._drift_reported = False
        self.schedule = Schedule()
        self.restart(skipped_steps=0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets a schedule of its own. Pickles of format 1 hold none."""
        vars(self).update(state, schedule=Schedule())

    def restart(self, skipped_steps: int) -> None:
        self.skipped_steps = skipped_steps
        self._skips_in_a_row = 0
        self.schedule.restart()

    def meet_new_ranks(self) -> None:
        """Ranks that are new to the job must agree with this one on when to compare replicas."""
        self._drift_reported = False
        self.schedule.restart()

    def checked_samples(self, samples: object) -> int:
        if self.how.op is not Average:
            raise ValueError("samples weights an average. Leave it out, or use op=Average.")
        return whole_number(samples, "samples")

    def update(
        self,
        group: Group,
        params: Parameters,
        window: Window,
        global_step: int,
        terms: Terms,
        learning_rate: object = None,
    ) -> Update | None:
        """Collective. Comparing the replicas, if that is due, is left to the caller."""
        due = self.may_check(group) and self.schedule.is_due
        census = take_census(group, params, window, terms, due, learning_rate, self._name)
        if not census.dense and not census.sparse:
            return None
        combined: Sequence[Gradient | None] = window.grads
        if self.how.op is Adasum:  # The caller combines the changes that these make.
            combined = window.grads or [None] * len(params.keys)
        elif not census.averaged:
            combined = combine(group, params, window, census, self.how, self._name)
        combined = params.in_own_dtypes(combined)
        if self.skip_nonfinite:
            finite, own = list(map(is_finite, combined)), window.grads

            def first_fault(index: int) -> float:
                return math.inf if not own or is_finite(own[index]) else 0

            if fault := explain_nonfinite(group, params.keys, finite, first_fault, self._name):
                self.skip(group, global_step, fault, self.skip_level)
                return None
        self.accept()
        rates_differ = census.rates_differ and self.may_check(group)
        return Update(global_step, params, combined, census.check_replicas, rates_differ)

    def accept(self) -> None:
        self._skips_in_a_row = 0
        self.schedule.events += 1

    def may_check(self, group: Group) -> bool:
        is_on = group.roster.size > 1 and group.settings.replica_check != "off"
        return is_on and not self._drift_reported

    def check_replicas(
        self,
        group: Group,
        params: Parameters,
        global_step: int,
        learning_rate: object,
        advice: str = "",
    ) -> Fingerprint:
        """Collective. Returns this rank's fingerprint."""
        own = Fingerprint.of(params.arrays, learning_rate)
        by_rank = gather_from_active(group, own, "replica check", self._name)
        self.compare(group, params.keys, by_rank, global_step, advice)
        return own

    def compare(
        self,
        group: Group,
        keys: Sequence[object],
        by_rank: Mapping[int, Fingerprint],
        global_step: int,
        advice: str = "",
    ) -> None:
        if not self._drift_reported and (drift := explain_drift(group.roster, keys, by_rank)):
            message = f"The replicas are not equal at global step {global_step}. {drift.text}"
            message += advice
            if group.settings.replica_check == "raise":
                raise MismatchError(message)
            self._drift_reported = True
            if group.roster.rank == drift.reporter:
                logger.warning("%s", message)

    def skip(
        self, group: Group, global_step: int, fault: Diagnosis, level: int = logging.WARNING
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
