"""How many cores a job started from here may use."""

import contextlib
import os
from collections.abc import Iterator

_MEMBERSHIP, _CGROUPS = "/proc/self/cgroup", "/sys/fs/cgroup"


def usable_cores() -> int:
    """A CPU quota, such as a container's, leaves all of the host's cores visible."""
    limits = [len(os.sched_getaffinity(0))]
    for files in _quota_files():
        with contextlib.suppress(ValueError):  # The files are missing, or the quota is "max".
            quota, period = map(int, " ".join(map(_read, files)).split())
            limits += [-(-quota // period)] * (quota > 0)
    return min(limits)


def _quota_files() -> Iterator[list[str]]:
    """Yield those of this process's cgroups and of all their parents, in versions 1 and 2."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        parts = path.rstrip("/").split("/")
        for folder in ("/".join(parts[: end + 1]) for end in range(len(parts))):
            if not controllers:
                yield [f"{_CGROUPS}{folder}/cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [f"{_CGROUPS}/cpu{folder}/cpu.cfs_{each}_us" for each in ("quota", "period")]


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""
