"""Compares the ranks' copies of the model, which data-parallel training assumes to be equal."""

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ringreduce.core.roster import Roster
from ringreduce.core.tensors.arrays import Array
from ringreduce.training.checks.findings import Diagnosis
from ringreduce.training.gradients.checksums import checksums

_LAST_DOUBLING, _LONGEST_GAP = 64, 100


class Schedule:
    """Says when to compare: at events 1, 2, 4 ... 64 after a start, and then at every 100th."""

    def __init__(self) -> None:
        self.restart()
        _schedules.add(self)

    def restart(self) -> None:
        self.events, self._next = 0, 1
        self._last_broadcast = -math.inf

    def after_broadcast(self) -> None:
        """A loop that broadcasts at every step must not be checked at every step."""
        if self.events > self._last_broadcast + 1:
            self.restart()
        self._last_broadcast = self.events

    @property
    def is_due(self) -> bool:
        """Is a check due at the coming event? It stays due until `checked` is called."""
        return self.events + 1 >= self._next

    def checked(self) -> None:
        self._next += self._next if self._next < _LAST_DOUBLING else _LONGEST_GAP


_schedules: "weakref.WeakSet[Schedule]" = weakref.WeakSet()


def restart_schedules() -> None:
    """Call this after a broadcast. Any state that it missed shows in the next few updates."""
    for schedule in list(_schedules):
        schedule.after_broadcast()


class Fingerprint(NamedTuple):
    learning_rate: str
    checksums: list[int]

    @classmethod
    def of(cls, arrays: list[Array], learning_rate: object) -> "Fingerprint":
        return cls(repr(learning_rate), checksums(arrays))


def explain_drift(
    roster: Roster, keys: Sequence[object], by_rank: Mapping[int, Fingerprint]
) -> Diagnosis | None:
    """Say how the replicas differ, or return None if they do not."""
    rates, sums_by_rank = zip(*by_rank.values(), strict=True)

    def camps(values: Sequence[Hashable]) -> dict[Hashable, str]:
        """Map each of the first few distinct values to the ranks that hold it."""
        held = dict(zip(by_rank, values, strict=True))
        return {
            value: roster.name(rank for rank in held if held[rank] == value)
            for value in list(dict.fromkeys(values))[:4]
        }

    findings = []
    if len(set(rates)) > 1:
        values = "; ".join(f"{rate} for {who}" for rate, who in camps(rates).items())
        findings.append(
            f"The learning rate differs: {values}. Drive its schedule by the global step, or by a "
            "loss that allreduce has averaged. After restoring a scheduler on one rank, send its "
            "state to the others with broadcast_object."
        )
    by_parameter = zip(keys, zip(*sums_by_rank, strict=True), strict=True)
    drifted = [(key, sums) for key, sums in by_parameter if len(set(sums)) > 1]
    if drifted:
        key, sums = drifted[0]
        others = f" (as do {len(drifted) - 1} more)" if len(drifted) > 1 else ""
        findings.append(
            f"Parameter {key!r} differs{others}: {' versus '.join(camps(sums).values())}. "
            "Call broadcast_parameters and broadcast_optimizer_state before training and after "
            "loading a checkpoint, and change parameters only in the same way on every rank."
        )
    return Diagnosis(" ".join(findings), min(by_rank)) if findings else None
