"""The `GpuPath` of a job. It loads CuPy and starts the NCCL thread only once they are needed."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ringreduce._native import Sequencer, Ticket, Timeline
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group, PreparedCall

if TYPE_CHECKING:
    from ringreduce.gpu.dispatcher import Dispatcher


class GpuGateway:
    def __init__(self, timeline: Timeline, twin_of: Callable[[Group], Group]) -> None:
        self.sequencer = Sequencer()
        self.groups: dict[int, Group] = {}  # by process set id
        self._timeline, self._twin_of = timeline, twin_of
        self._dispatcher: Dispatcher | None = None
        self._starting = threading.Lock()

    def prepare(
        self, group: Group, kind: Kind, tensors: Any, first: Any, mode: int, argument: Any
    ) -> PreparedCall:
        if self._dispatcher is None:
            self._start(first)
        return self._new_call(group, kind, tensors, mode, argument)

    def serve(self) -> None:
        if self._dispatcher is None and self.sequencer.has_rounds():
            self._start(None)

    def has_ended(self, group: Group, ticket: Ticket) -> bool:
        dispatcher = self._dispatcher or self._start(None)
        if dispatcher.flight.failure or group.set_id not in self.groups:
            return True
        lane = dispatcher.flight.lane_of(group)
        if dispatcher.has_finished(lane, ticket):
            return True
        dispatcher.flight.keep_deadline(lane, ticket)
        return False

    def wait_for_matched(self, group: Group) -> None:
        if (dispatcher := self._dispatcher) and (latest := group.engine.latest_on_gpu()):
            lane = dispatcher.flight.lane_of(group)
            dispatcher.flight.wait(lane, latest, lambda: dispatcher.has_finished(lane, latest))

    def route_of(self, group: Group) -> str | None:
        return self._dispatcher.flight.lane_of(group).route if self._dispatcher else None

    def release(self, group: Group) -> None:
        if latest := group.engine.latest_on_gpu():
            flight = (self._dispatcher or self._start(None)).flight
            lane = flight.lane_of(group)
            self.sequencer.wake()
            flight.wait(lane, latest, lambda: lane.closed, closing=True)
            del flight.lanes[group.set_id]
        if group.set_id > 0:  # Set 0 is needed to name this rank, and twins are not listed.
            del self.groups[group.set_id]

    def close(self) -> None:
        if self._dispatcher:
            self._thread.stop()
        self.groups.clear()

    def _start(self, tensor: Any) -> "Dispatcher":
        from ringreduce.core.tensors import cuda
        from ringreduce.gpu.call import GpuCall
        from ringreduce.gpu.dispatcher import Dispatcher
        from ringreduce.gpu.nccl_thread import NcclThread

        with self._starting:
            if self._dispatcher is None:
                local_rank = self.groups[0].roster.seat
                device = cuda.own_device(local_rank) if tensor is None else cuda.device_of(tensor)
                dispatcher = Dispatcher(device, self.sequencer, self.groups[0])
                self._thread = NcclThread(dispatcher, self.groups, self._timeline, self._twin_of)
                self._new_call = partial(GpuCall, dispatcher)
                self._dispatcher = dispatcher
        return self._dispatcher
