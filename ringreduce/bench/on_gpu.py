"""The benchmarks of `--device cuda`, beside bare calls to NCCL and beside PyTorch's back end."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import ringreduce as rr
from ringreduce.bench.measurements import Row, bandwidth_row, comparison
from ringreduce.bench.samples import Sample, wrong_on_all_ranks
from ringreduce.bench.timing import interleave, median_microseconds, median_ratio
from ringreduce.core.groups.world import world
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors import cuda, cuda_packages
from ringreduce.gpu.routes.over_nccl import OverNccl, codes_of, new_communicator

# So few calls fit any queue, so the host's time is measured without waiting for the GPU.
_QUEUED_CALLS, _HOST_ROUNDS = 8, 5

Call = Callable[[], object]


def allreduce(sizes: list[int], dtype: np.dtype[Any], op: ReduceOp) -> Iterator[Row]:
    with _Bench(dtype, op) as bench:
        for size_bytes in sizes:
            sample = Sample(size_bytes, dtype, op)
            wrong, seconds, rest = bench.measure(
                [sample], lambda each: rr.allreduce_(each[0], op=op)
            )
            bus_factor = 2 * (rr.size() - 1) / rr.size()
            yield bandwidth_row(sample.array.nbytes, bus_factor, wrong, seconds, "nccl") | rest


def grouped(count: int, size_bytes: int) -> Iterator[Row]:
    float32 = np.dtype(np.float32)
    samples = [Sample(size_bytes, float32) for _ in range(count)]
    with _Bench(float32, rr.Sum) as bench:
        wrong, seconds, rest = bench.measure(
            samples, lambda each: rr.grouped_allreduce_(each, op=rr.Sum)
        )
    yield {
        "tensors": count,
        "bytes": samples[0].array.nbytes,
        "time_us": median_microseconds(seconds["ours"]),
        "wrong": wrong,
        **comparison(seconds, "nccl"),
        **rest,
    }


class _Bench(ExitStack):
    def __init__(self, dtype: np.dtype[Any], op: ReduceOp) -> None:
        super().__init__()
        self._dtype, self._op, self._stream = dtype, op, cuda.current_stream()
        self._peers: dict[str, Callable[[cuda.GpuArray], Call]] = {}
        has_torch = any(each.name == "PyTorch" for each in cuda_packages.frameworks())
        if has_torch:  # It is imported first, so that all rivals use its NCCL.
            from ringreduce.bench import torch_peer
        rr.allreduce(cuda.from_host(np.zeros(1, np.float32)))
        rr.barrier()
        # If our own calls have to go through host memory, NCCL would refuse these ranks.
        if world().gpu.route_of(world()) != OverNccl.ROUTE:
            return
        self._communicator, self._peers["nccl"] = new_communicator(world()), self._bare
        self.callback(self._communicator.destroy)
        if all(rr.allgather_object(has_torch)):
            self.enter_context(torch_peer.running("nccl"))
            self._peers["torch"] = lambda array: torch_peer.allreduce(array, op)

    def measure(
        self, samples: list[Sample], ours: Callable[[list[cuda.GpuArray]], object]
    ) -> tuple[int, dict[str, list[float]], Row]:
        """Return the number of wrong elements, the times, and the columns that only a GPU has."""
        originals = [cuda.from_host(sample.array) for sample in samples]
        arrays = [original.copy() for original in originals]
        ours(arrays)
        for sample, array in zip(samples, arrays, strict=True):
            sample.array[:] = array.get()

        def reset() -> None:
            for array, original in zip(arrays, originals, strict=True):
                array[...] = original
            self._stream.synchronize()

        rivals = {name: _in_turn(list(map(peer, arrays))) for name, peer in self._peers.items()}
        rivals["ours"] = lambda: ours(arrays)
        seconds = interleave(rivals, reset, self._stream.synchronize)
        by_torch = seconds.get("torch")
        rest: Row = {
            "torch_us": median_microseconds(by_torch) if by_torch else None,
            "torch_speedup": median_ratio(by_torch, seconds["ours"]) if by_torch else None,
            "host_us": 1e6 * statistics.median(_host_seconds(rivals["ours"])),
        }
        return wrong_on_all_ranks(*samples), seconds, rest

    def _bare(self, array: cuda.GpuArray) -> Call:
        address, codes = array.data.ptr, codes_of(self._dtype.name, self._op)
        return partial(
            self._communicator.allReduce, address, address, array.size, *codes, self._stream.ptr
        )


def _in_turn(calls: list[Call]) -> Call:
    """A peer gets one call for each array."""
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def _host_seconds(call: Call) -> Iterator[float]:
    for _ in range(_HOST_ROUNDS):
        rr.barrier()
        call()  # This brings the ranks into step.
        start = time.perf_counter()
        for _ in range(_QUEUED_CALLS):
            call()
        yield (time.perf_counter() - start) / _QUEUED_CALLS
    rr.barrier()
