"""The core's way into the GPU path, which it loads and starts only when that is needed."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ringreduce._native import Sequencer, Ticket
from ringreduce.core.calls import Kind

if TYPE_CHECKING:
    from ringreduce.core.group import Group
    from ringreduce.gpu.call import GpuCall
    from ringreduce.gpu.launcher import Launcher


class GpuGateway:
    """One for each job."""

    def __init__(self, twin_of: "Callable[[Group], Group]") -> None:
        self.sequencer = Sequencer()
        self.groups: dict[int, Group] = {}  # by process set id
        self._twin_of = twin_of
        self._launcher: Launcher | None = None
        self._starting = threading.Lock()

    def prepare(
        self, group: "Group", kind: Kind, tensors: Any, first: Any, mode: int, argument: Any
    ) -> "GpuCall":
        """`first` is one of the tensors that is on a GPU."""
        from ringreduce.gpu.call import GpuCall

        return GpuCall(self._launcher or self._start(first), group, kind, tensors, mode, argument)

    def serve(self) -> None:
        """A rank that has joined can be needed on the GPU without ever having used it."""
        if self._launcher is None and self.sequencer.has_rounds():
            self._start(None)

    def has_ended(self, group: "Group", ticket: Ticket) -> bool:
        """For a GPU operation that has matched. It keeps the deadline."""
        launcher = self._launcher or self._start(None)
        if launcher.flight.failure or launcher.has_finished(group, ticket):
            return True
        launcher.flight.keep_deadline(launcher.lane_of(group), ticket)
        return False

    def wait_for_matched(self, group: "Group") -> None:
        if self._launcher and (latest := group.engine.latest_on_gpu()):
            launcher, lane = self._launcher, self._launcher.lane_of(group)
            launcher.flight.wait(lane, latest, lambda: launcher.has_finished(group, latest))

    def route_of(self, group: "Group") -> str | None:
        """How the set's GPU tensors travel, once some have."""
        communicator = self._launcher.lane_of(group).communicator if self._launcher else None
        return communicator.ROUTE if communicator else None

    def release(self, group: "Group") -> None:
        """After this rank has left the set."""
        if latest := group.engine.latest_on_gpu():
            (self._launcher or self._start(None)).release(group, latest)
        if group.set_id > 0:  # the whole job's names this rank until the end, and a twin has none
            del self.groups[group.set_id]

    def close(self) -> None:
        if self._launcher:
            self._launcher.stop()
        self.groups.clear()

    def _start(self, tensor: Any) -> "Launcher":
        from ringreduce.gpu import cuda
        from ringreduce.gpu.launcher import Launcher

        with self._starting:
            if self._launcher is None:
                local_rank = self.groups[0].roster.local_rank
                device = cuda.own_device(local_rank) if tensor is None else cuda.device_of(tensor)
                self._launcher = Launcher(device, self.sequencer, self.groups, self._twin_of)
        return self._launcher
