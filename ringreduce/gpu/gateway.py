"""The `GpuPath` of a job. It loads CuPy and starts the NCCL thread only once they are needed."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ringreduce._native import Sequencer, Ticket
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group

if TYPE_CHECKING:
    from ringreduce.gpu.call import GpuCall
    from ringreduce.gpu.nccl_thread import NcclThread


class GpuGateway:
    def __init__(self, twin_of: Callable[[Group], Group]) -> None:
        self.sequencer = Sequencer()
        self.groups: dict[int, Group] = {}  # by process set id
        self._twin_of = twin_of
        self._nccl_thread: NcclThread | None = None
        self._starting = threading.Lock()

    def prepare(
        self, group: Group, kind: Kind, tensors: Any, first: Any, mode: int, argument: Any
    ) -> "GpuCall":
        from ringreduce.gpu.call import GpuCall

        return GpuCall(
            self._nccl_thread or self._start(first), group, kind, tensors, mode, argument
        )

    def serve(self) -> None:
        if self._nccl_thread is None and self.sequencer.has_rounds():
            self._start(None)

    def has_ended(self, group: Group, ticket: Ticket) -> bool:
        thread = self._nccl_thread or self._start(None)
        if thread.flight.failure or thread.has_finished(group, ticket):
            return True
        thread.flight.keep_deadline(thread.lane_of(group), ticket)
        return False

    def wait_for_matched(self, group: Group) -> None:
        if self._nccl_thread and (latest := group.engine.latest_on_gpu()):
            thread, lane = self._nccl_thread, self._nccl_thread.lane_of(group)
            thread.flight.wait(lane, latest, lambda: thread.has_finished(group, latest))

    def route_of(self, group: Group) -> str | None:
        return self._nccl_thread.lane_of(group).route if self._nccl_thread else None

    def release(self, group: Group) -> None:
        if latest := group.engine.latest_on_gpu():
            (self._nccl_thread or self._start(None)).release(group, latest)
        if group.set_id > 0:  # Set 0 is needed to name this rank, and twins are not listed.
            del self.groups[group.set_id]

    def close(self) -> None:
        if self._nccl_thread:
            self._nccl_thread.stop()
        self.groups.clear()

    def _start(self, tensor: Any) -> "NcclThread":
        from ringreduce.core.tensors import cuda
        from ringreduce.gpu.nccl_thread import NcclThread

        with self._starting:
            if self._nccl_thread is None:
                local_rank = self.groups[0].roster.local_rank
                device = cuda.own_device(local_rank) if tensor is None else cuda.device_of(tensor)
                self._nccl_thread = NcclThread(device, self.sequencer, self.groups, self._twin_of)
        return self._nccl_thread
