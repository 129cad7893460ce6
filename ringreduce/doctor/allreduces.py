"""Timed, checked allreduces: within each host, over the whole job, and on the GPUs."""

import contextlib
import os
import time
from collections.abc import Iterator

import numpy as np

import ringreduce as rr
from ringreduce.bench.samples import Sample, wrong_on_all_ranks
from ringreduce.core.groups.world import world
from ringreduce.core.tensors.devices import to_host
from ringreduce.doctor.findings import Fault

_BYTES = 16 << 20
_GPU_FIX = (
    "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn off ACS or the IOMMU; if "
    "NCCL_IB_DISABLE=1 does, check InfiniBand."
)


@contextlib.contextmanager
def job_of(ranks: list[int] | None, seconds: float) -> Iterator[None]:
    os.environ |= {"RINGREDUCE_TIMEOUT": str(seconds), "RINGREDUCE_TIMELINE": "DYNAMIC"}
    rr.init(ranks)
    yield
    rr.shutdown()


def check_allreduce(what: str, on_gpu: bool = False) -> str:
    """Return a line for the report, or raise Fault."""
    sample = Sample(_BYTES, np.dtype(np.float32))
    fix = _GPU_FIX if on_gpu else "Check those hosts' memory, load and network cards."
    try:
        for _ in range(2):  # The first call makes the connections, so the second is reported.
            sample.fill()
            seconds = _reduce_on_gpu(sample) if on_gpu else _reduce(sample.array)
        wrong = wrong_on_all_ranks(sample)
    except (RuntimeError, MemoryError) as error:
        raise Fault(f"the {what} failed: {str(error).rstrip('.')}", fix) from None
    if wrong:
        raise Fault(f"the {what} gave {wrong} wrong elements", fix)
    route = world().gpu.route_of(world()) if on_gpu else world().link
    return f"{what}: 16 MiB in {seconds * 1e3:.1f} ms, by {route}"


def _reduce(array: object) -> float:
    rr.barrier()
    start = time.perf_counter()
    rr.allreduce_(array, op=rr.Sum)
    rr.barrier()  # This also waits for the GPU.
    return time.perf_counter() - start


def _reduce_on_gpu(sample: Sample) -> float:
    from ringreduce.core.tensors import cuda

    array = cuda.from_host(sample.array)
    seconds = _reduce(array)
    sample.array[:] = to_host(array)
    return seconds
