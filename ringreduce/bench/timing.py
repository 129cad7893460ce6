"""Times rival implementations in turn within one job, so that they meet the same noise."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import repeat

import numpy as np

import ringreduce as rr

_MOST_CALLS = 5000


def interleave(
    rivals: Mapping[str, Callable[[], object]],
    reset: Callable[[], object],
    finish: Callable[[], object] = lambda: None,
    rounds: int = 9,
    batch_seconds: float = 0.01,
) -> dict[str, list[float]]:
    """Return, for each rival and round, the seconds that a call took on the slowest rank.

    Every rank must call this. `finish` waits for work that a batch of calls has only queued.
    """
    time_batch = functools.partial(_time_batch, reset=reset, finish=finish)
    # The first calls pay for page faults and connections.
    calls = {}
    for name, call in rivals.items():
        time_batch(call, 1)
        calls[name] = min(_MOST_CALLS, 1 + int(batch_seconds / time_batch(call, 2)))

    names = list(rivals)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in np.roll(names, turn).tolist():
            seconds[name].append(time_batch(rivals[name], calls[name]))
    return seconds


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def median_microseconds(seconds: list[float]) -> float:
    return statistics.median(seconds) * 1e6


def _time_batch(
    call: Callable[[], object],
    calls: int,
    reset: Callable[[], object],
    finish: Callable[[], object],
) -> float:
    reset()
    # The first barrier may find ranks asleep, and they wake at different times.
    rr.barrier()
    rr.barrier()
    start = time.perf_counter()
    for _ in repeat(None, calls):
        call()
    finish()
    return float(rr.allreduce((time.perf_counter() - start) / calls, op=rr.Max))
