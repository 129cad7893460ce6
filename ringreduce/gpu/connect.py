"""Chooses and makes a process set's communicator."""

import os
from collections import Counter
from collections.abc import Callable

from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.tensors import cuda
from ringreduce.gpu.communicator import Alone, Communicator
from ringreduce.gpu.over_nccl import OverNccl, binding
from ringreduce.gpu.through_host import ThroughHost

_NO_NCCL = (
    "NCCL is not installed for",
    "Run `pip install nvidia-nccl-cu13` there, or nvidia-nccl-cu12 for CUDA 12.",
)
_SHARED = (
    "A GPU is shared among",
    "Start one rank for each GPU, and import CuPy before init() or choose the device by "
    "local_rank().",
)


class GpuConnector:
    def __init__(self, device: int, stream: cuda.Stream, twin_of: Callable[[Group], Group]) -> None:
        self._device = device
        self._stream = stream
        self._twin_of = twin_of
        self._has_said_why = False

    def connect(self, group: Group) -> Communicator:
        """Every rank must call this. All use NCCL if all can, and host memory otherwise."""
        roster = group.roster
        if roster.size == 1:
            return Alone(self._stream)
        # NCCL refuses ranks with the same host and bus id, and takes this variable for the host.
        host = os.environ.get("NCCL_HOSTID") or roster.leaders[roster.rank]
        everyone = group.rendezvous.share(((host, cuda.bus_id(self._device)), bool(binding())))
        users = Counter(gpu for gpu, _ in everyone)
        sharing = [rank for rank, (gpu, _) in enumerate(everyone) if users[gpu] > 1]
        without = [rank for rank, (_, has_nccl) in enumerate(everyone) if not has_nccl]
        if not sharing and not without:
            return OverNccl(self._stream, group)

        ranks, (cause, fix) = (sharing, _SHARED) if sharing else (without, _NO_NCCL)
        if roster.rank == ranks[0] and not self._has_said_why:
            self._has_said_why = True
            effect = "so GPU tensors go through host memory, which is slower"
            logger.warning("%s %s, %s. %s", cause, roster.name(ranks), effect, fix)
        return ThroughHost(self._stream, self._twin_of(group))
