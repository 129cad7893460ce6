"""Launches a round behind the one before it, for the NCCL thread or for a caller."""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ringreduce._native import Sequencer, Ticket
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import Call, Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.process.ending import CallGuard
from ringreduce.core.tensors import cuda
from ringreduce.gpu.flight import Flight, Lane, Launch
from ringreduce.gpu.steps import add_transfers
from ringreduce.gpu.work import Work

# A waiting caller can say more about a stall, so it gets to go first.
_GUARD_GRACE_SECONDS = 3
# Each launch holds events, and may hold memory, so the host may run only this far ahead of the GPU.
_MOST_LAUNCHES = 256
_MOST_HELD_BYTES = 256 << 20


class Dispatcher:
    def __init__(self, device: int, sequencer: Sequencer, world: Group) -> None:
        self.device, self.sequencer, self.flight = device, sequencer, Flight(sequencer)
        self.waiting: dict[int, Work] = {}  # Work is here under its token until the launch.
        self.taking = threading.Lock()  # The NCCL thread holds this while it takes work from there.
        self.tokens = itertools.count(1)
        self.who, timeout = world.roster.name_self(), world.settings.timeout
        # It kills the process if a call hangs, since NCCL cannot be interrupted while it connects.
        self._guard = CallGuard(
            timeout and timeout + _GUARD_GRACE_SECONDS,
            f"ringreduce: {self.who} gave up after {timeout:g} s inside CUDA or NCCL, in ",
            "; ending the job. Check the other ranks' output, and run with NCCL_DEBUG=INFO.",
        )
        self._guarding = {kind: partial(self._guard.enter, kind.name.lower()) for kind in Kind}

    def make_room(self) -> None:
        """Raise if the GPU path has failed, and wait if the host is too far ahead."""
        flight, launches = self.flight, self.flight.launches
        flight.check()
        try:
            held_bytes = launches[-1].held_so_far - launches[0].held_so_far
            middle = launches[(len(launches) - 1) // 2]
        except IndexError:  # There are none, or the NCCL thread is retiring them.
            return
        if len(launches) >= _MOST_LAUNCHES or held_bytes >= _MOST_HELD_BYTES:
            lane, ticket = middle.lane, middle.tickets[-1]
            flight.wait(lane, ticket, lambda: self.has_finished(lane, ticket))

    def has_finished(self, lane: Lane, ticket: Ticket) -> bool:
        if lane.finished >= ticket.gpu_number:
            return True
        self.sequencer.wake()
        return False

    def launch_aside(
        self, lane: Lane, tickets: list[Ticket], works: list[Work], stream: cuda.Stream
    ) -> None:
        """Launch on the NCCL thread's stream, which must be current."""
        ready = [work.ready for work in works if work.ready]
        launch = Launch(lane, tickets, stream, ready, cuda.new_event(), set(works), False)
        for event in ready:
            stream.wait_event(event)
        assert lane.communicator
        if lane.communicator.BLOCKS:
            stream.synchronize()
            lane.group.engine.on_gpu_start(tickets[-1])
        steps: list[cuda.Step] = []
        with cuda.allocating_with(works[0].allocator):
            _scratch = self._add_steps(steps, launch, works)
        for step in steps:
            step()

    def launch_here(self, group: Group, ticket: Ticket, work: Work, token: int) -> None:
        """Launch claimed work on its own stream, if no other work is to go before it or with it."""
        if not self.sequencer.is_turn_of(token):
            return
        lane = self.flight.lane_of(group)
        if lane.communicator is None or lane.communicator.BLOCKS:
            return
        work.match = ticket
        held: set[object] = {work} if work.held_bytes else set()
        launch = Launch(lane, [ticket], work.stream, [work.ready], cuda.new_event(), held, True)
        steps: list[cuda.Step] = [partial(self.waiting.pop, token), self._guarding[work.form.kind]]
        try:
            _scratch = self._add_steps(steps, launch, [work])
            steps.append(self._guard.leave)
            if error := self.sequencer.run_in_turn(token, steps):
                raise error
        except Exception:
            # The call has matched, so a caller who tried it again would be one ahead for good.
            with self.failing(lane, ticket):
                raise

    def _add_steps(self, steps: list[cuda.Step], launch: Launch, works: list[Work]) -> object:
        """No step may be Python code, in which a signal's handler could stop a launch halfway."""
        stream, launches = launch.stream, self.flight.launches
        try:
            before = launches[-1]
        except IndexError:
            before = launch
        if before.stream is not stream:
            steps.append(partial(stream.wait_event, before.done))
        launch.held_so_far = before.held_so_far
        scratch = add_transfers(steps, launch, works)
        steps += partial(stream.record, launch.done), partial(launches.append, launch)
        for work in works:
            launch.held_so_far += work.held_bytes
            steps.append(partial(setattr, work, "launch", launch))
        return scratch

    @contextmanager
    def guarded(self, purpose: str) -> Iterator[None]:
        self._guard.enter(purpose)
        try:
            yield
        finally:
            self._guard.leave()

    @contextmanager
    def failing(self, lane: Lane | None, what: Ticket | str) -> Iterator[None]:
        """An error in the block ends the GPU path."""
        try:
            yield
        except RingReduceError as error:
            self.flight.fail(error)
            raise
        except Exception as error:
            if isinstance(what, Ticket) and lane:
                what = Call.of(what.call).describe(lane.group.roster, what.name)
            failure = RingReduceError(
                f"{self.who} cannot complete {what}: {type(error).__name__}: {error}. If the "
                "cause is not clear, check the other ranks' output, and run with NCCL_DEBUG=INFO."
            )
            failure.__cause__ = error
            self.flight.fail(failure)
            raise failure from error
