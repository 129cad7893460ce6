"""How many cores a job started from here may use."""

import os

_CGROUP_LIMIT = "/sys/fs/cgroup/cpu.max"


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    try:
        # A container's CPU limit leaves all of the host's cores visible.
        with open(_CGROUP_LIMIT) as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # The file is missing, or its quota is "max".
        return allowed
    return min(allowed, -(-quota // period))
