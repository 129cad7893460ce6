"""Data for the benchmarks, whose results are known."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import ringreduce as rr
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors.arrays import Array

# The period is prime, so that data in the wrong place is noticed.
_PERIOD = 13


class Sample:
    """An array whose reduction is known exactly, in any order and in any type."""

    def __init__(
        self, size_bytes: int, dtype: np.dtype[Any], op: ReduceOp = rr.Sum, empty: Any = np.empty
    ) -> None:
        self.array: Array = empty(max(1, size_bytes // dtype.itemsize), dtype)
        by_rank = np.array([self._pattern(rank) for rank in range(rr.size())])
        expected = by_rank.mean(axis=0) if op is rr.Average else by_rank.sum(axis=0)
        # The block is long enough to make filling fast, and short enough to take little memory.
        periods = min(4096, 1 + len(self.array) // _PERIOD)
        self._input = np.tile(self._pattern(rr.rank()), periods).astype(dtype)
        self._expected = np.tile(expected, periods).astype(dtype)
        self.fill()

    @staticmethod
    def _pattern(rank: int) -> Array:
        # Sums stay below 128, which every type holds, however many ranks there are.
        return (np.arange(_PERIOD) + 5 * rank) % _PERIOD * (rank < 10)

    def _blocks(self) -> Iterator[Array]:
        for start in range(0, len(self.array), len(self._input)):
            yield self.array[start : start + len(self._input)]

    def fill(self) -> None:
        for block in self._blocks():
            block[:] = self._input[: len(block)]

    def count_wrong(self) -> int:
        return sum(int((b != self._expected[: len(b)]).sum()) for b in self._blocks())


def fill(samples: list[Sample]) -> None:
    for sample in samples:
        sample.fill()


def wrong_on_all_ranks(*samples: Sample) -> int:
    return int(rr.allreduce(sum(sample.count_wrong() for sample in samples), op=rr.Sum))
