"""What each benchmark measures. These run on every rank of a job, and yield rows of figures."""

import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import ringreduce as rr
from ringreduce.bench.samples import Sample, fill, wrong_on_all_ranks
from ringreduce.bench.timing import interleave, median_microseconds, median_ratio
from ringreduce.core.bootstrap.start import runs_without_mpi
from ringreduce.core.groups.world import world
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors.arrays import Array

Row: TypeAlias = dict[str, float | str | None]


def allreduce(sizes: list[int], dtype: np.dtype[Any], op: ReduceOp) -> Iterator[Row]:
    for size_bytes in sizes:
        yield _allreduce_row(Sample(size_bytes, dtype, op), op)


def allreduce_beside_gloo(sizes: list[int], dtype: np.dtype[Any], op: ReduceOp) -> Iterator[Row]:
    from ringreduce.bench import torch_peer

    with torch_peer.running():
        for size_bytes in sizes:
            sample = Sample(size_bytes, dtype, op)
            yield _allreduce_row(sample, op, torch_peer.allreduce(sample.array))


def _allreduce_row(sample: Sample, op: ReduceOp, gloo: Callable[[], object] | None = None) -> Row:
    array = sample.array
    rr.allreduce_(array, op=op)
    wrong = wrong_on_all_ranks(sample)

    bits = array.view(f"u{min(array.itemsize, 8)}")
    rivals: dict[str, Callable[[], object]] = {
        "ours": lambda: rr.allreduce_(array, op=op),
        "pass": lambda: np.invert(bits, out=bits),
    }
    if gloo:
        rivals["gloo"] = gloo
    elif array.itemsize != 2 or array.dtype.kind in "iu":  # Not every MPI has 16-bit floats.
        rivals |= _mpi_allreduce(array)
    seconds = interleave(rivals, sample.fill)

    bus_factor, peer = 2 * (rr.size() - 1) / rr.size(), "gloo" if gloo else "mpi"
    return bandwidth_row(array.nbytes, bus_factor, wrong, seconds, peer) | {
        "pass_us": median_microseconds(seconds["pass"]),
        "passes": median_ratio(seconds["ours"], seconds["pass"]),
    }


def adasum(sizes: list[int]) -> Iterator[Row]:
    for size_bytes in sizes:
        array = np.ones(max(1, size_bytes // 4), np.float32)  # Equal tensors stay as they are.
        rivals = {op.name: partial(rr.allreduce_, array, op=op) for op in (rr.Adasum, rr.Average)}
        seconds = interleave(rivals, lambda: None)
        yield {
            "bytes": array.nbytes,
            "time_us": median_microseconds(seconds["Adasum"]),
            "cost": median_ratio(seconds["Adasum"], seconds["Average"]),
            "wrong": rr.allreduce(int((array != 1).sum()), op=rr.Sum),
        }


def shared_arrays(sizes: list[int]) -> Iterator[Row]:
    return map(_shared_array_row, sizes)


def _shared_array_row(size_bytes: int) -> Row:
    """A pass over the array precedes each allreduce, as the program's own writes would. Without
    it, a shared array's data would never leave the cache of the rank that reduces it."""
    samples = [Sample(size_bytes, np.dtype(np.float32), empty=e) for e in (np.empty, rr.empty)]
    for sample in samples:
        rr.allreduce_(sample.array, op=rr.Sum)
    wrong = wrong_on_all_ranks(*samples)
    ordinary, shared = (sample.array for sample in samples)

    def write(array: Array) -> Array:
        return np.negative(array, out=array)

    rivals = {
        "ordinary": lambda: rr.allreduce_(write(ordinary), op=rr.Sum),
        "shared": lambda: rr.allreduce_(write(shared), op=rr.Sum),
        "pass": lambda: write(ordinary),
    }
    seconds = interleave(rivals, lambda: fill(samples))
    return {
        "bytes": shared.nbytes,
        "ordinary_us": median_microseconds(seconds["ordinary"]),
        "shared_us": median_microseconds(seconds["shared"]),
        "gain": median_ratio(seconds["ordinary"], seconds["shared"]),
        "passes": median_ratio(seconds["shared"], seconds["pass"]) - 1,
        "wrong": wrong,
    }


def bandwidth_row(
    size_bytes: int,
    bus_factor: float,
    wrong: int,
    seconds: dict[str, list[float]],
    peer: str = "mpi",
) -> Row:
    time_us = median_microseconds(seconds["ours"])
    return {
        "bytes": size_bytes,
        "time_us": time_us,
        "algbw_gb_s": size_bytes / time_us / 1e3,
        "busbw_gb_s": size_bytes / time_us / 1e3 * bus_factor,
        "wrong": wrong,
        **comparison(seconds, peer),
    }


def comparison(seconds: dict[str, list[float]], peer: str) -> Row:
    theirs = seconds.get(peer)
    return {
        f"{peer}_us": median_microseconds(theirs) if theirs else None,
        "speedup": median_ratio(theirs, seconds["ours"]) if theirs else None,
    }


def _mpi_allreduce(array: Array) -> dict[str, Callable[[], object]]:
    if runs_without_mpi():
        return {}
    from mpi4py import MPI

    # The names are looked up once, so that MPI is timed at its best. It has no average, and is not
    # charged for the division.
    call, in_place, total = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.SUM
    message = [array, MPI.Datatype.fromcode(array.dtype.char)]
    return {"mpi": lambda: call(in_place, message, total)}


def network(size_bytes: int) -> Iterator[Row]:
    hosts = len(set(world().roster.leaders))
    sample = Sample(size_bytes, np.dtype(np.float32))
    array = sample.array
    rivals: dict[str, Callable[[], object]] = {
        "ours": lambda: rr.allreduce_(array, op=rr.Sum),
        "fp16": lambda: rr.allreduce_(array, op=rr.Sum, compression=rr.Compression.fp16),
    }
    wrong = 0
    for call in rivals.values():
        sample.fill()
        call()
        wrong += wrong_on_all_ranks(sample)
    seconds = interleave(rivals | _mpi_allreduce(array), sample.fill)
    time_us = median_microseconds(seconds["ours"])
    yield {
        "hosts": hosts,
        "bytes": array.nbytes,
        "time_us": time_us,
        "link_gbit_s": 2 * (hosts - 1) / hosts * 8 * array.nbytes / time_us / 1e3,
        "wrong": wrong,
        **comparison(seconds, "mpi"),
        "fp16_us": median_microseconds(seconds["fp16"]),
        "fp16_gain": median_ratio(seconds["ours"], seconds["fp16"]),
    }


def transfer(collective: str, sizes: list[int]) -> Iterator[Row]:
    for size_bytes in sizes:
        yield _transfer_row(collective, max(1, size_bytes // 4 // rr.size()))


def _transfer_row(collective: str, share: int) -> Row:
    """The row's size is that of the larger of input and output. MPI's result is the reference."""
    from mpi4py import MPI

    comm, whole = MPI.COMM_WORLD, share * rr.size()
    array = Sample(4 * (share if collective == "allgather" else whole), np.dtype(np.float32)).array
    # MPI writes into an array made beforehand, while our time includes making the result.
    output = np.empty(share if collective == "reducescatter" else whole, np.float32)
    sent, received = [array, MPI.FLOAT], [output, MPI.FLOAT]
    rivals: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "broadcast": (lambda: rr.broadcast_(array, 0), lambda: comm.Bcast(sent, 0)),
        "allgather": (lambda: rr.allgather(array), lambda: comm.Allgather(sent, received)),
        "alltoall": (lambda: rr.alltoall(array), lambda: comm.Alltoall(sent, received)),
        "reducescatter": (
            lambda: rr.reducescatter(array, op=rr.Sum),
            lambda: comm.Reduce_scatter_block(sent, received),
        ),
    }
    ours, peer = rivals[collective]
    if collective == "broadcast":  # Both are timed on one array, so they use the same pages.
        output[:] = array
        comm.Bcast(received, 0)
    else:
        peer()
    wrong = rr.allreduce(int((ours() != output).sum()), op=rr.Sum)
    seconds = interleave({"ours": ours, "mpi": peer}, lambda: None)
    bus_factor = 1 if collective == "broadcast" else (rr.size() - 1) / rr.size()
    return bandwidth_row(4 * whole, bus_factor, wrong, seconds)


def asynchronous(counts: list[int], size_bytes: int) -> Iterator[Row]:
    for count in counts:
        yield _asynchronous_row([Sample(size_bytes, np.dtype(np.float32)) for _ in range(count)])


def _asynchronous_row(samples: list[Sample]) -> Row:
    from mpi4py import MPI

    named = [(sample.array, f"layer{index}.weight") for index, sample in enumerate(samples)]
    messages = [[sample.array, MPI.FLOAT] for sample in samples]
    blocking, in_place, total = MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, MPI.SUM

    def ours() -> None:
        for handle in [rr.allreduce_async_(array, op=rr.Sum, name=name) for array, name in named]:
            rr.synchronize(handle)

    def peer() -> None:
        for message in messages:
            blocking(in_place, message, total)

    ours()
    wrong = wrong_on_all_ranks(*samples)
    seconds = interleave({"ours": ours, "mpi": peer}, lambda: fill(samples))
    return {
        "tensors": len(samples),
        "bytes": samples[0].array.nbytes,
        "time_us": median_microseconds(seconds["ours"]),
        "wrong": wrong,
        **comparison(seconds, "mpi"),
    }


def grouped(count: int, size_bytes: int) -> Iterator[Row]:
    float32 = np.dtype(np.float32)
    parts = [Sample(size_bytes, float32) for _ in range(count)]
    arrays = [part.array for part in parts]
    whole = Sample(sum(array.nbytes for array in arrays), float32)
    rr.grouped_allreduce_(arrays, op=rr.Sum)
    wrong = wrong_on_all_ranks(*parts)

    rivals = {
        "grouped": lambda: rr.grouped_allreduce_(arrays, op=rr.Sum),
        "single": lambda: rr.allreduce_(whole.array, op=rr.Sum),
    }
    seconds = interleave(rivals, lambda: fill([*parts, whole]))
    yield {
        "tensors": count,
        "bytes": arrays[0].nbytes,
        "grouped_us": median_microseconds(seconds["grouped"]),
        "single_us": median_microseconds(seconds["single"]),
        "cost": median_ratio(seconds["grouped"], seconds["single"]),
        "wrong": wrong,
    }


def memory(size_bytes: int) -> Iterator[Row]:
    sample = Sample(size_bytes, np.dtype(np.float32))
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * resource.getpagesize()
    rr.allreduce_(sample.array, op=rr.Sum)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    yield {
        "bytes": sample.array.nbytes,
        "added_mib": rr.allreduce(max(0, peak - resident) / 2**20, op=rr.Max),
        "wrong": wrong_on_all_ranks(sample),
    }
