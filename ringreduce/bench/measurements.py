"""What each benchmark measures. These run on every rank of a job, and yield rows of figures."""

import resource
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

import ringreduce as rr
from ringreduce.bench.timing import interleave, median_microseconds, median_ratio
from ringreduce.core.arrays import Array
from ringreduce.core.ops import ReduceOp

Row: TypeAlias = dict[str, float | None]

# A prime, so that data which lands in the wrong place shows.
_PERIOD = 13


class _Sample:
    """An array whose reduction is known exactly, in any order and in any type."""

    def __init__(self, size_bytes: int, dtype: np.dtype[Any], op: ReduceOp = rr.Sum) -> None:
        self.array: Array = np.empty(max(1, size_bytes // dtype.itemsize), dtype)
        by_rank = np.array([self._pattern(rank) for rank in range(rr.size())])
        expected = by_rank.mean(axis=0) if op is rr.Average else by_rank.sum(axis=0)
        # Long enough that filling costs little, short enough to take no memory to speak of.
        self._input = np.tile(self._pattern(rr.rank()), 4096).astype(dtype)
        self._expected = np.tile(expected, 4096).astype(dtype)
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


def _wrong_on_all_ranks(*samples: _Sample) -> int:
    return int(rr.allreduce(sum(sample.count_wrong() for sample in samples), op=rr.Sum))


def allreduce(sizes: list[int], dtype: np.dtype[Any], op: ReduceOp) -> Iterator[Row]:
    for size_bytes in sizes:
        yield _allreduce_row(_Sample(size_bytes, dtype, op), op)


def _allreduce_row(sample: _Sample, op: ReduceOp) -> Row:
    array = sample.array
    rr.allreduce_(array, op=op)
    wrong = _wrong_on_all_ranks(sample)

    bits = array.view(f"u{min(array.itemsize, 8)}")
    rivals: dict[str, Callable[[], object]] = {
        "ours": lambda: rr.allreduce_(array, op=op),
        "pass": lambda: np.invert(bits, out=bits),
    }
    if array.itemsize != 2 or array.dtype.kind in "iu":  # MPI has no 16-bit floats to rely on
        rivals["mpi"] = _mpi_allreduce(array)
    seconds = interleave(rivals, sample.fill)

    time_us = median_microseconds(seconds["ours"])
    algorithm_bandwidth = array.nbytes / time_us / 1e3
    peer = seconds.get("mpi")
    return {
        "bytes": array.nbytes,
        "time_us": time_us,
        "algbw_gb_s": algorithm_bandwidth,
        "busbw_gb_s": algorithm_bandwidth * 2 * (rr.size() - 1) / rr.size(),
        "wrong": wrong,
        "mpi_us": median_microseconds(peer) if peer else None,
        "speedup": median_ratio(peer, seconds["ours"]) if peer else None,
        "pass_us": median_microseconds(seconds["pass"]),
        "passes": median_ratio(seconds["ours"], seconds["pass"]),
    }


def _mpi_allreduce(array: Array) -> Callable[[], object]:
    from mpi4py import MPI

    # Looked up once, so that the peer is timed at its best. MPI has no average, and is not
    # charged for the division.
    call, in_place, total = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.SUM
    message = [array, MPI.Datatype.fromcode(array.dtype.char)]
    return lambda: call(in_place, message, total)


def grouped(count: int, size_bytes: int) -> Iterator[Row]:
    float32 = np.dtype(np.float32)
    parts = [_Sample(size_bytes, float32) for _ in range(count)]
    arrays = [part.array for part in parts]
    whole = _Sample(sum(array.nbytes for array in arrays), float32)
    rr.grouped_allreduce_(arrays, op=rr.Sum)
    wrong = _wrong_on_all_ranks(*parts)

    def reset() -> None:
        for sample in (*parts, whole):
            sample.fill()

    rivals = {
        "grouped": lambda: rr.grouped_allreduce_(arrays, op=rr.Sum),
        "single": lambda: rr.allreduce_(whole.array, op=rr.Sum),
    }
    seconds = interleave(rivals, reset)
    yield {
        "tensors": count,
        "bytes": arrays[0].nbytes,
        "grouped_us": median_microseconds(seconds["grouped"]),
        "single_us": median_microseconds(seconds["single"]),
        "cost": median_ratio(seconds["grouped"], seconds["single"]),
        "wrong": wrong,
    }


def memory(size_bytes: int) -> Iterator[Row]:
    sample = _Sample(size_bytes, np.dtype(np.float32))
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * resource.getpagesize()
    rr.allreduce_(sample.array, op=rr.Sum)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield {
        "bytes": sample.array.nbytes,
        "added_mib": rr.allreduce(max(0, peak - resident) / 2**20, op=rr.Max),
        "wrong": _wrong_on_all_ranks(sample),
    }
