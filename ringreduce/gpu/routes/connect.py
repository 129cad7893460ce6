"""Chooses and makes a process set's communicator."""

import os
from collections import Counter
from collections.abc import Callable

from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.tensors import cuda, cuda_packages
from ringreduce.gpu.routes.communicator import Alone, Communicator
from ringreduce.gpu.routes.over_nccl import OverNccl, binding
from ringreduce.gpu.routes.through_host import ThroughHost

_ONE_EACH = (
    "Start one rank for each GPU, and import CuPy before init() or choose the device by "
    "local_rank()."
)


class GpuConnector:
    def __init__(self, device: int, twin_of: Callable[[Group], Group]) -> None:
        self._device = device
        self._twin_of = twin_of
        self._has_said_why = False

    def connect(self, group: Group) -> Communicator:
        """Every rank must call this. All use NCCL if all can, and host memory otherwise."""
        roster = group.roster
        if roster.size == 1:
            return Alone()
        # NCCL refuses ranks with the same host and bus id, and takes this variable for the host.
        host = os.environ.get("NCCL_HOSTID") or roster.leaders[roster.rank]
        everyone = group.rendezvous.share(((host, cuda.bus_id(self._device)), bool(binding())))
        users = Counter(gpu for gpu, _ in everyone)
        sharing = [rank for rank, (gpu, _) in enumerate(everyone) if users[gpu] > 1]
        without = [rank for rank, (_, has_nccl) in enumerate(everyone) if not has_nccl]
        if not sharing and not without:
            return OverNccl(group)

        ranks = sharing or without
        if roster.rank == ranks[0] and not self._has_said_why:
            self._has_said_why = True
            cause = "A GPU is shared among" if sharing else "NCCL is not installed for"
            fix = _ONE_EACH if sharing else cuda_packages.get_nccl()
            effect = "so GPU tensors go through host memory, which is slower"
            logger.warning("%s %s, %s. %s", cause, roster.name(ranks), effect, fix)
        return ThroughHost(self._twin_of(group))
