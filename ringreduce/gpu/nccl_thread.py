"""The NCCL thread. It makes communicators, launches the rounds that no caller does, on a stream of
its own, and watches all launches to their end.

It never touches a stream of the program's, which may be capturing a graph.
"""

import threading
import time
from collections.abc import Callable, Mapping

from ringreduce._native import Ticket, Timeline
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import Call
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.tensors import cuda
from ringreduce.gpu.dispatcher import Dispatcher
from ringreduce.gpu.flight import Lane, Launch
from ringreduce.gpu.forms import stand_in_form
from ringreduce.gpu.routes.connect import GpuConnector
from ringreduce.gpu.routes.over_nccl import binding
from ringreduce.gpu.work import Work

# Each look at the launches takes the GIL from the program, so they are this far apart.
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_BETWEEN_CLOSE_LOOKS = 1e-3  # This is for a timeline, which shows when we saw each end.
_STOPPING_SECONDS = 0.5


class NcclThread:
    def __init__(
        self,
        dispatcher: Dispatcher,
        groups: Mapping[int, Group],
        timeline: Timeline,
        twin_of: Callable[[Group], Group],
    ) -> None:
        self._dispatcher, self._flight = dispatcher, dispatcher.flight
        self._sequencer, self._groups = dispatcher.sequencer, groups
        self._timeline, self._stopping = timeline, False
        binding()  # Importing it changes the warning filters, which only the first thread may do.
        with cuda.on_device(dispatcher.device):
            self._stream = cuda.new_stream()
        self._connector = GpuConnector(dispatcher.device, twin_of)
        self._thread = threading.Thread(target=self._run, name="ringreduce NCCL", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._sequencer.wake()
        self._thread.join(_STOPPING_SECONDS)  # It is stuck only if the job has failed.

    def _run(self) -> None:
        dispatcher = self._dispatcher
        try:
            with dispatcher.failing(None, "its work on the GPU"):
                cuda.tolerate_captures()
                cuda.use_device(dispatcher.device)
                with self._stream:
                    self._serve()
        except RingReduceError:
            with dispatcher.guarded("the abort of its communicators"):
                for lane in list(self._flight.lanes.values()):
                    if lane.communicator:
                        lane.communicator.abort()

    def _serve(self) -> None:
        looked_at = 0.0
        while not self._stopping:
            is_recording = self._timeline.is_recording()
            pause = _SECONDS_BETWEEN_CLOSE_LOOKS if is_recording else _SECONDS_BETWEEN_LOOKS
            taken = self._sequencer.take(pause)
            self._flight.check()
            if taken:
                self._take_turn(*taken)
            if not taken or time.monotonic() - looked_at >= pause:
                looked_at = time.monotonic()
                self._flight.follow_failures()
                self._look()
                cuda.release_kept()
                for token in self._sequencer.take_dropped():
                    self._dispatcher.waiting.pop(token, None)
        self._flight.check()

    def _take_turn(self, set_id: int, tickets: list[Ticket], is_last: bool) -> None:
        dispatcher, lane = self._dispatcher, self._flight.lane_of(self._groups[set_id])
        with dispatcher.taking:
            works = list(map(self._work_of, tickets))
        if works:
            purpose = works[0].form.kind.name.lower()
            with dispatcher.failing(lane, tickets[0]), dispatcher.guarded(purpose):
                if lane.communicator is None:
                    self._connect(lane)
                dispatcher.launch_aside(lane, tickets, works, self._stream)
        for launched in filter(None, [work.launched for work in works]):
            launched.release()
        if is_last:
            self._close(lane)
        self._sequencer.end_turn()

    def _work_of(self, ticket: Ticket) -> Work:
        if ticket.gpu_token:
            work = self._dispatcher.waiting.pop(ticket.gpu_token)
            work.match = ticket
            return work
        return Work(stand_in_form(Call.of(ticket.call)), [], None)

    def _connect(self, lane: Lane) -> None:
        lane.communicator = self._connector.connect(lane.group)
        lane.route = lane.communicator.ROUTE
        facts = self._dispatcher.who, self._dispatcher.device, lane.group.set_id, lane.route
        logger.info("%s uses GPU %d; route of process set %d: %s", *facts)

    def _close(self, lane: Lane) -> None:
        """All ranks close the communicator together, as NCCL needs, when the first one leaves."""
        while self._flight.launches:
            self._look()
            time.sleep(_SECONDS_BETWEEN_CLOSE_LOOKS)
        with self._dispatcher.failing(lane, "shutdown"), self._dispatcher.guarded("shutdown"):
            communicator, lane.communicator = lane.communicator, None
            lane.known_steps.clear()
            if communicator:
                communicator.close()
        lane.closed = True

    def _look(self) -> None:
        """Retire the launches that have ended, and keep the deadline of the oldest that has not."""
        launches = list(self._flight.launches)
        # Launches end in order, so if the GPU keeps up, one query tells of all.
        have_all_ended = bool(launches) and self._has_ended(launches[-1], launches[0])
        for launch in launches:
            if not have_all_ended and not self._has_ended(launch, launch):
                self._watch(launch)
                return
            self._retire(launch)

    def _has_ended(self, launch: Launch, oldest: Launch) -> bool:
        with self._dispatcher.failing(oldest.lane, oldest.tickets[0]):
            return cuda.has_fired(launch.done)

    def _watch(self, launch: Launch) -> None:
        lane, tickets = launch.lane, launch.tickets
        with self._dispatcher.failing(lane, tickets[0]):
            while launch.ready and cuda.has_fired(launch.ready[-1]):
                launch.ready.pop()
            if not launch.ready:
                lane.group.engine.on_gpu_start(tickets[-1])
            assert lane.communicator
            lane.communicator.check()
            self._flight.keep_deadline(lane, tickets[0])

    def _retire(self, launch: Launch) -> None:
        engine = launch.lane.group.engine
        engine.on_gpu_start(launch.tickets[-1])
        for ticket in launch.tickets:
            engine.on_gpu_end(ticket)
        self._flight.launches.popleft()
        launch.held.clear()
        launch.lane.finished = launch.tickets[-1].gpu_number
