"""The NCCL thread. It launches matched operations in the order that all ranks share, on a stream of
its own, and watches them to their end. No other thread calls NCCL."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ringreduce._native import Sequencer, Ticket
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import UNEVEN, Call
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.process.ending import CallGuard
from ringreduce.core.tensors import cuda
from ringreduce.gpu.communicator import Communicator
from ringreduce.gpu.connect import GpuConnector
from ringreduce.gpu.enqueue import allocate_results, enqueue
from ringreduce.gpu.flight import Flight, Lane, Launch
from ringreduce.gpu.forms import stand_in_form
from ringreduce.gpu.over_nccl import binding
from ringreduce.gpu.work import Work

# Each look at the launches takes the GIL from the program, so the pauses between looks grow.
_FIRST_LOOK_SECONDS = 1e-3
_LONGEST_LOOK_SECONDS = 0.02
_IDLE_SECONDS = 0.5
# Launches hold memory, so the host may run only this far ahead of the GPU.
_MOST_LAUNCHES = 64
_MOST_BYTES = 256 << 20
_CROWDED_LOOK_SECONDS = 100e-6
# A waiting caller can say more about a stall, so it gets to go first.
_GUARD_GRACE_SECONDS = 3


class NcclThread:
    def __init__(
        self,
        device: int,
        sequencer: Sequencer,
        groups: Mapping[int, Group],
        twin_of: Callable[[Group], Group],
    ) -> None:
        self.device = device
        self.flight = Flight()
        self.waiting: dict[int, Work] = {}  # Work is here under its token until the launch.
        self.taking = threading.Lock()  # This is held while work is taken from `waiting`.
        self._tokens = itertools.count(1)
        self._sequencer = sequencer
        self._groups = groups
        self._stopping = False
        self._who, timeout = groups[0].roster.name_self(), groups[0].settings.timeout
        self._guard = CallGuard(
            timeout and timeout + _GUARD_GRACE_SECONDS,
            f"ringreduce: {self._who} gave up after {timeout:g} s inside CUDA or NCCL, in ",
            "; ending the job. Check the other ranks' output, and run with NCCL_DEBUG=INFO.",
        )
        binding()  # Importing it changes the warning filters, which only the first thread may do.
        with cuda.on_device(device):
            self._stream = cuda.new_stream()
        self._connector = GpuConnector(device, self._stream, twin_of)
        self._thread = threading.Thread(target=self._run, name="ringreduce NCCL", daemon=True)
        self._thread.start()

    def lane_of(self, group: Group) -> Lane:
        lanes = self.flight.lanes
        return lanes.get(group.set_id) or lanes.setdefault(group.set_id, Lane(group))

    def enter(self, work: Work) -> int:
        """Keep the work until its operation has matched, and return the token for that."""
        token = next(self._tokens)
        self.waiting[token] = work
        return token

    def has_finished(self, group: Group, ticket: Ticket) -> bool:
        released = group.set_id not in self._groups
        if released or self.lane_of(group).finished >= ticket.gpu_number:
            return True
        self._sequencer.wake()
        return False

    def release(self, group: Group, latest: Ticket) -> None:
        """Wait for the end of a set that this rank has left."""
        lane = self.lane_of(group)
        self.flight.wait(lane, latest, lambda: lane.closed, closing=True)
        del self.flight.lanes[group.set_id]

    def stop(self) -> None:
        self._stopping = True
        self._sequencer.wake()
        self._thread.join(_IDLE_SECONDS)  # It is stuck only if the job has failed.

    def _run(self) -> None:
        try:
            with self._failing(None, "the start of its GPU thread"):
                cuda.use_device(self.device)
                with self._stream:
                    self._serve()
        except RingReduceError:
            with self._guarded("the abort of its communicators"):
                for lane in list(self.flight.lanes.values()):
                    if lane.communicator:
                        lane.communicator.abort()

    def _serve(self) -> None:
        pause, looked_at = _IDLE_SECONDS, 0.0
        while not self._stopping:
            taken = self._sequencer.take(pause if self.flight.launches else _IDLE_SECONDS)
            pause = _FIRST_LOOK_SECONDS if taken else min(2 * pause, _LONGEST_LOOK_SECONDS)
            self.flight.check()
            if taken:
                set_id, tickets, is_last = taken
                lane = self.lane_of(self._groups[set_id])
                if tickets:
                    self._launch(lane, tickets)
                if is_last:
                    self._close(lane)
            if not taken or time.monotonic() - looked_at >= _FIRST_LOOK_SECONDS:
                looked_at = time.monotonic()
                self.flight.follow_failures()
                self._look()
                for token in self._sequencer.take_dropped():
                    self.waiting.pop(token, None)
        self.flight.check()

    def _launch(self, lane: Lane, tickets: list[Ticket]) -> None:
        self._look_until(self._has_room)
        with self.taking:
            works = list(map(self._take, tickets))
        with self._failing(lane, tickets[0]), self._guarded(works[0].form.kind.name.lower()):
            communicator = self._communicator_of(lane)
            for work, ticket in zip(works, tickets, strict=True):
                if work.form.kind in UNEVEN:
                    allocate_results(work, ticket)
            ready = [work.ready for work in works if work.ready]
            launch = Launch(lane, tickets, sum(work.form.size for work in works), ready)
            launch.held += works
            for event in ready:
                self._stream.wait_event(event)
            if communicator.BLOCKS:
                self._stream.synchronize()
                lane.group.engine.on_gpu_start(tickets[-1])
            for work in works:
                work.launch = launch  # This keeps its memory alive if `enqueue` fails halfway.
            enqueue(works, tickets, communicator, lane.group.roster, self._stream, launch.held)
            launch.done = cuda.record(self._stream)
        self.flight.launches.append(launch)
        for work in works:
            work.launched.release()

    def _communicator_of(self, lane: Lane) -> Communicator:
        if lane.communicator is None:
            lane.communicator = self._connector.connect(lane.group)
            lane.route = route = lane.communicator.ROUTE
            set_id = lane.group.set_id
            logger.info(
                "%s uses GPU %d; route of process set %d: %s", self._who, self.device, set_id, route
            )
        return lane.communicator

    def _take(self, ticket: Ticket) -> Work:
        if ticket.gpu_token:
            return self.waiting.pop(ticket.gpu_token)
        form = stand_in_form(Call.of(ticket.call))
        return Work(form, sources=[0] * len(form.items), targets=[0] * len(form.items))

    def _close(self, lane: Lane) -> None:
        """All ranks close the communicator together, as NCCL needs, when the first one leaves."""
        self._look_until(lambda: not self.flight.launches)
        with self._failing(lane, "shutdown"), self._guarded("shutdown"):
            communicator, lane.communicator = lane.communicator, None
            if communicator:
                communicator.close()
        lane.closed = True

    def _has_room(self) -> bool:
        launches = self.flight.launches
        return len(launches) < 2 or (
            len(launches) < _MOST_LAUNCHES and sum(each.size for each in launches) < _MOST_BYTES
        )

    def _look_until(self, is_enough: Callable[[], bool]) -> None:
        while not is_enough():
            self._look()
            if not is_enough():
                time.sleep(_CROWDED_LOOK_SECONDS)

    def _look(self) -> None:
        """Retire the launches that have ended, and keep the deadline of the oldest that has not."""
        while self.flight.launches:
            launch = self.flight.launches[0]
            lane, engine, tickets = launch.lane, launch.lane.group.engine, launch.tickets
            with self._failing(lane, tickets[0]):
                ended = cuda.has_fired(launch.done)
                while launch.ready and (ended or cuda.has_fired(launch.ready[-1])):
                    launch.ready.pop()
                if not launch.ready:
                    engine.on_gpu_start(tickets[-1])
                if not ended:
                    assert lane.communicator
                    lane.communicator.check()
                    self.flight.keep_deadline(lane, tickets[0])
                    return
            for ticket in tickets:
                engine.on_gpu_end(ticket)
            self.flight.launches.popleft()
            launch.held.clear()
            lane.finished = tickets[-1].gpu_number

    @contextmanager
    def _guarded(self, purpose: str) -> Iterator[None]:
        """Kill the process if the block hangs. NCCL cannot be interrupted while it connects."""
        self._guard.enter(purpose)
        try:
            yield
        finally:
            self._guard.leave()

    @contextmanager
    def _failing(self, lane: Lane | None, what: Ticket | str) -> Iterator[None]:
        try:
            yield
        except RingReduceError as error:
            self.flight.fail(error)
            raise
        except Exception as error:
            if isinstance(what, Ticket) and lane:
                what = Call.of(what.call).describe(lane.group.roster, what.name)
            failure = RingReduceError(
                f"{self._who} cannot complete {what}: {type(error).__name__}: {error}. If the "
                "cause is not clear, check the other ranks' output, and run with NCCL_DEBUG=INFO."
            )
            failure.__cause__ = error
            self.flight.fail(failure)
            raise failure from error
