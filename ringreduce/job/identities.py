"""Hands out the names by which all ranks of a job know the same optimizer."""

import weakref
from collections import Counter
from typing import Any, NamedTuple


class OptimizerKey(NamedTuple):
    """A key does not depend on a rank's optimizers for other models, or on garbage collection."""

    model: str
    job_number: int
    place: int  # This many optimizers for the same model were made earlier in that job.


class Identities:
    """Each job counts afresh, since ranks may have got unequally far in one that has failed."""

    def __init__(self, job_number: int) -> None:
        self.job_number = job_number
        # For each set of ranks that train together, this counts the optimizers they have used.
        self.used: Counter[tuple[int, ...]] = Counter()
        # The optimizers that read one of the job's boards, oldest first.
        self.followers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.made: Counter[str] = Counter()
        self._origin = job_number

    def carry_on_from(self, made: Counter[str]) -> None:
        """An elastic job's optimizers keep their keys, whichever job a worker made them in."""
        self._origin, self.made = -1, made.copy()

    def next_key(self, model: str) -> OptimizerKey:
        self.made[model] += 1
        return OptimizerKey(model, self._origin, self.made[model] - 1)

    def next_number(self, ranks: tuple[int, ...]) -> int:
        """Call this at an optimizer's first use, since a rank may make some that it never uses."""
        self.used[ranks] += 1
        return self.used[ranks]
