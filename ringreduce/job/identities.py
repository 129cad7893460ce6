"""Hands out the names by which all ranks of a job know the same optimizer."""

import weakref
from collections import Counter
from typing import Any, NamedTuple


class OptimizerKey(NamedTuple):
    """It stays the same whatever else a rank makes, and whenever it collects its garbage."""

    model: str
    job_number: int
    place: int  # It counts the optimizers over such a model that were made earlier in that job.


class Identities:
    """Each job counts afresh, since ranks may have got unequally far in one that has failed."""

    def __init__(self, job_number: int) -> None:
        self.job_number = job_number
        # By the ranks that train together, how many optimizers they have begun to use.
        self.used: Counter[tuple[int, ...]] = Counter()
        # The optimizers that read one of the job's boards, oldest first.
        self.followers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._made: Counter[str] = Counter()

    def next_key(self, model: str) -> OptimizerKey:
        self._made[model] += 1
        return OptimizerKey(model, self.job_number, self._made[model] - 1)

    def next_number(self, ranks: tuple[int, ...]) -> int:
        """Give this at an optimizer's first use, since one rank may make more than the others."""
        self.used[ranks] += 1
        return self.used[ranks]
