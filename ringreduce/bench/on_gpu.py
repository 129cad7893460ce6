"""The benchmarks of `--device cuda`, beside bare calls to NCCL through the same binding."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import ringreduce as rr
from ringreduce.bench.measurements import Row, bandwidth_row, comparison
from ringreduce.bench.samples import Sample, wrong_on_all_ranks
from ringreduce.bench.timing import interleave, median_microseconds
from ringreduce.core.groups.world import world
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors import cuda
from ringreduce.gpu.over_nccl import OverNccl, codes_of, new_communicator


def allreduce(sizes: list[int], dtype: np.dtype[Any], op: ReduceOp) -> Iterator[Row]:
    bench = _Bench(dtype, op)
    for size_bytes in sizes:
        sample = Sample(size_bytes, dtype, op)
        wrong, seconds = bench.measure([sample], lambda arrays: rr.allreduce_(arrays[0], op=op))
        bus_factor = 2 * (rr.size() - 1) / rr.size()
        yield bandwidth_row(sample.array.nbytes, bus_factor, wrong, seconds, "nccl")
    bench.close()


def grouped(count: int, size_bytes: int) -> Iterator[Row]:
    float32 = np.dtype(np.float32)
    bench, samples = _Bench(float32, rr.Sum), [Sample(size_bytes, float32) for _ in range(count)]
    wrong, seconds = bench.measure(samples, lambda arrays: rr.grouped_allreduce_(arrays, op=rr.Sum))
    yield {
        "tensors": count,
        "bytes": samples[0].array.nbytes,
        "time_us": median_microseconds(seconds["ours"]),
        "wrong": wrong,
        **comparison(seconds, "nccl"),
    }
    bench.close()


class _Bench:
    def __init__(self, dtype: np.dtype[Any], op: ReduceOp) -> None:
        self._dtype, self._op, self._stream = dtype, op, cuda.current_stream()
        rr.allreduce(cuda.from_host(np.zeros(1, np.float32)))
        rr.barrier()
        # If our own calls have to go through host memory, NCCL would refuse these ranks.
        has_peer = world().gpu.route_of(world()) == OverNccl.ROUTE
        self._peer = new_communicator(world()) if has_peer else None

    def measure(
        self, samples: list[Sample], ours: Callable[[list[cuda.GpuArray]], object]
    ) -> tuple[int, dict[str, list[float]]]:
        """Return the number of wrong elements, and the times. NCCL gets one call per array."""
        originals = [cuda.from_host(sample.array) for sample in samples]
        arrays = [original.copy() for original in originals]
        ours(arrays)
        for sample, array in zip(samples, arrays, strict=True):
            sample.array[:] = array.get()

        def reset() -> None:
            for array, original in zip(arrays, originals, strict=True):
                array[...] = original
            self._stream.synchronize()

        rivals = {"ours": lambda: ours(arrays)}
        if self._peer:
            rivals["nccl"] = self._bare(arrays)
        return wrong_on_all_ranks(*samples), interleave(rivals, reset, self._stream.synchronize)

    def _bare(self, arrays: list[cuda.GpuArray]) -> Callable[[], object]:
        assert self._peer
        call, rest = self._peer.allReduce, (*codes_of(self._dtype.name, self._op), self._stream.ptr)
        calls = [(array.data.ptr, array.data.ptr, array.size, *rest) for array in arrays]

        def peer() -> None:
            for arguments in calls:
                call(*arguments)

        return peer

    def close(self) -> None:
        if self._peer:
            self._peer.destroy()
