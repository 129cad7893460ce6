"""What the engine's cost model expects of an allreduce on many hosts, and what a job measures."""

import functools
from collections.abc import Iterator

import numpy as np

import ringreduce as rr
from ringreduce import _native
from ringreduce.bench.measurements import Row
from ringreduce.bench.timing import interleave, median_microseconds
from ringreduce.core.groups.world import world

_SIZES = (4, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20)
_LARGEST_MEASURED = 16 << 20
_SECONDS_TO_SEND = 3e-6


def expected(hosts: int, ranks: int, size: int, latency_us: float, gbit_s: float) -> Row:
    costs = latency_us / 1e6, _SECONDS_TO_SEND, 8e-9 / gbit_s
    chosen, ring = _native.model_allreduce(size, ranks, hosts, *costs)
    return {"hosts": hosts, "bytes": size, "model_us": chosen * 1e6, "ring_us": ring * 1e6}


def table(hosts: list[int], latency_us: float, gbit_s: float) -> list[Row]:
    return [expected(each, each, size, latency_us, gbit_s) for each in hosts for size in _SIZES]


def checked(latency_us: float, gbit_s: float) -> Iterator[Row]:
    hosts = len(set(world().roster.leaders))
    for size in (each for each in _SIZES if each <= _LARGEST_MEASURED):
        call = functools.partial(rr.allreduce_, np.zeros(size // 4, np.float32))
        seconds = interleave({"ours": call}, lambda: None, batch_seconds=0.2)["ours"]
        row = expected(hosts, rr.size(), size, latency_us, gbit_s)
        yield row | {"time_us": median_microseconds(seconds)}
