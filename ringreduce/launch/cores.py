"""How many cores a job started from here may use."""

import math
import os
from pathlib import Path

_CGROUP_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    try:
        # A container's CPU limit leaves all of the host's cores visible.
        quota, period = map(int, _CGROUP_LIMIT.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return allowed
    return min(allowed, math.ceil(quota / period))
