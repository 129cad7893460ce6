"""What a host has, and the table that compares hosts."""

import contextlib
import importlib.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ringreduce._version import __version__
from ringreduce.core.tensors import cuda_packages
from ringreduce.launch.cluster.probe import this_machine
from ringreduce.launch.rank.cores import usable_cores
from ringreduce.launch.request.hosts import some

NONE = "-"


@dataclass(frozen=True)
class HostFacts:
    host: str
    addresses: tuple[str, ...]  # These tell apart hosts that have the same name.
    python: str
    ringreduce: str
    cores: int
    shm_bytes: int
    shm_free: int
    driver: str
    ranks: int = 1
    mpi: str = NONE
    cupy: str = NONE
    cupy_error: str = ""
    nccl: str = NONE
    gpus: tuple[str, ...] = ()
    peer_access: str = NONE
    framework: str = NONE  # This lists those that are built for CUDA.
    # These are the fixes that suit the host's packages, and any conflict among those with its fix.
    get_cupy: str = ""
    get_nccl: str = ""
    conflict: tuple[str, str] | None = None

    def shown(self) -> dict[str, str]:
        models = [f"{self.gpus.count(name)} x {name}" for name in dict.fromkeys(self.gpus)]
        return {
            "ranks": str(self.ranks),
            "Python": self.python,
            "ringreduce": self.ringreduce,
            "MPI": self.mpi,
            "framework": self.framework,
            "CuPy": "broken" if self.cupy_error else self.cupy,
            "NCCL": self.nccl,
            "driver": self.driver,
            "GPUs": ", ".join(models) or NONE,
            "peer access": self.peer_access,
            "cores": str(self.cores),
            "/dev/shm": f"{self.shm_bytes / 2**30:.2f} GiB",
        }


def own_facts() -> HostFacts:
    """Collect every fact but the MPI library, which has not been loaded yet."""
    machine, total, free = this_machine(), 0, 0
    with contextlib.suppress(OSError):
        total, _, free = shutil.disk_usage("/dev/shm")
    facts = HostFacts(
        host=machine.hostname,
        addresses=tuple(map(str, machine.interfaces)),
        python=platform.python_version(),
        ringreduce=__version__,
        cores=usable_cores(),
        shm_bytes=total,
        shm_free=free if os.access("/dev/shm", os.W_OK) else 0,
        driver=_driver_version(),
        framework=", ".join(map(str, cuda_packages.frameworks())) or NONE,
        get_cupy=cuda_packages.get_cupy(),
        get_nccl=cuda_packages.get_nccl(),
        conflict=cuda_packages.conflict(),
    )
    if "cupy" not in sys.modules and not importlib.util.find_spec("cupy"):
        return facts
    try:
        return _with_gpus(facts)
    except Exception as error:
        return replace(facts, cupy_error=" ".join(str(error.__cause__ or error).split())[:300])


def _driver_version() -> str:
    with contextlib.suppress(OSError):
        text = Path("/proc/driver/nvidia/version").read_text()
        if version := re.search(r"\s(\d+\.\d+(\.\d+)?)\s", text):
            return version[1]
    return NONE


def _with_gpus(facts: HostFacts) -> HostFacts:
    from ringreduce.core.tensors import cuda

    devices = range(cuda.device_count())
    peers = [cuda.can_reach(a, b) for a in devices for b in devices if a != b]
    from ringreduce.gpu.routes.over_nccl import nccl_version

    number = nccl_version()
    return replace(
        facts,
        cupy=sys.modules["cupy"].__version__,
        nccl=f"{number // 10000}.{number // 100 % 100}.{number % 100}" if number else NONE,
        gpus=tuple(map(cuda.device_name, devices)),
        peer_access=f"{sum(peers) // 2} of {len(peers) // 2} pairs" if peers else NONE,
    )


def table(hosts: Sequence[HostFacts]) -> str:
    """Hosts that are alike share a column."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for facts in hosts:
        alike.setdefault(tuple(facts.shown().values()), []).append(facts.host)
    labels = [
        f"{'*' if len(set(row)) > 1 else ' '} {label}"
        for label, *row in zip(hosts[0].shown(), *alike, strict=True)
    ]
    columns = [["  host", *labels], *([some(names, 4), *cells] for cells, names in alike.items())]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join(lines + ["* differs between hosts"] * (len(alike) > 1))
