"""How far GPU operations have come, and what happens when one cannot end.

A result is handed to the caller's stream before it is complete. An abort ends NCCL's kernels on
this rank, and can let those of other ranks end too, all with wrong data that such a stream would go
on with. So a failure is raised, and NCCL aborted, only once every rank has said that none of its
streams waits for a result. Otherwise the process is killed, which ends no other rank's kernel.

An elastic job aborts at once, since it goes back to a commit for which all GPU work had ended well.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ringreduce._native import Sequencer, Ticket
from ringreduce.core.errors import RankLostError, RingReduceError, StallError
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.stalls import StallWatch
from ringreduce.core.notices import logger
from ringreduce.core.process import ending
from ringreduce.core.tensors import cuda
from ringreduce.gpu.routes.communicator import Communicator

_SPIN_SECONDS = 200e-6
_LONGEST_PAUSE_SECONDS = 1e-3
_SECONDS_TO_FOLLOW = 2


@dataclass(eq=False)
class Lane:
    """One process set's GPU operations."""

    group: Group
    communicator: Communicator | None = None
    route: str | None = None  # This outlasts the communicator, which any rank can close.
    finished: int = 0  # This is the gpu_number of the last operation that has ended.
    closed: bool = False
    watch: tuple[int, StallWatch] | None = None  # The int is `finished` when the watch began.
    # This has the steps of earlier rounds, each with the memory that they need.
    known_steps: dict[object, tuple[list[cuda.Step], object]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Launch:
    """One round's operations, once they are queued on a stream."""

    lane: Lane
    tickets: list[Ticket]
    stream: cuda.Stream
    ready: list[cuda.Event]  # It still waits for these events of the callers' streams.
    done: cuda.Event
    held: set[object]  # This work stays alive until `done` fires.
    handed_over: bool
    held_so_far: int = 0  # This adds up the held bytes of this launch and of those before it.


class Flight:
    """The state of all GPU operations, which callers share with the NCCL thread."""

    def __init__(self, sequencer: Sequencer) -> None:
        self._sequencer = sequencer
        self.lanes: dict[int, Lane] = {}  # by process set id
        self.launches: deque[Launch] = deque()  # These are unfinished, and the oldest is first.
        self.failure: RingReduceError | None = None
        self._lock = threading.RLock()

    def lane_of(self, group: Group) -> Lane:
        return self.lanes.get(group.set_id) or self.lanes.setdefault(group.set_id, Lane(group))

    def check(self) -> None:
        if self.failure:
            with self._lock:  # Wait until `fail` has decided whether to kill the process.
                raise type(self.failure)(*self.failure.args) from self.failure.__cause__

    def hand_over(self, launch: Launch, stream: cuda.Stream) -> None:
        """Make `stream` wait for the results."""
        with self._lock:
            self.check()
            launch.handed_over = True
        stream.wait_event(launch.done)

    def keep_deadline(self, lane: Lane, ticket: Ticket, closing: bool = False) -> None:
        """Call this often while waiting. Any of the set's operations ending counts as progress."""
        self.follow_failures()
        finished, group = lane.finished, lane.group
        if finished >= ticket.gpu_number and not closing:
            return
        if lane.watch is None or lane.watch[0] != finished:
            lane.watch = finished, StallWatch(group.roster, group.settings, group.rendezvous)
        try:
            lane.watch[1].check(group.engine, ticket)
        except (RankLostError, StallError) as error:
            self.fail(error)
            self.check()

    def wait(
        self, lane: Lane, ticket: Ticket, is_over: Callable[[], bool], closing: bool = False
    ) -> None:
        start = time.monotonic()
        while not is_over():
            self.keep_deadline(lane, ticket, closing)
            waited = time.monotonic() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 8, _LONGEST_PAUSE_SECONDS))
        self.check()  # An abort fires events too.

    def follow_failures(self) -> None:
        """Fail if another rank has."""
        for lane in list(self.lanes.values()):
            if ranks := lane.group.engine.gpu_failures():
                roster = lane.group.roster
                text = f"the GPU path has failed for {roster.name(ranks)}. See the error there."
                self.fail(RingReduceError(f"{roster.name_self()} cannot go on: {text}"))
        self.check()

    def fail(self, error: RingReduceError) -> None:
        """No GPU operation of any set works after this, since each waits for the one before."""
        with self._lock:
            if self.failure:
                return
            self.failure = error
            logger.error("%s", error)  # There may be no caller left to raise it in.
            lanes = [lane for lane in list(self.lanes.values()) if not lane.closed]
            is_launching = self._sequencer.halt()
            if not ending.policy.rolls_back and (
                is_launching or self._is_awaited() or not _others_follow(lanes)
            ):
                ending.kill_now(
                    "ringreduce: ending the job, because a stream may be waiting for an unfinished "
                    "result and would go on with wrong data"
                )
            for lane in lanes:
                lane.group.abandon(str(error))

    def _is_awaited(self) -> bool:
        with suppress(RuntimeError):  # A device that has failed gives no data to anyone.
            return any(e.handed_over and not cuda.has_fired(e.done) for e in list(self.launches))
        return False


def _others_follow(lanes: list[Lane]) -> bool:
    """Report the failure, wait briefly for all ranks to do so, and say if an abort is safe."""
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    for lane in lanes:
        lane.group.engine.on_gpu_failure()
    while time.monotonic() < deadline:
        for lane in lanes:
            lane.group.engine.probe(False)
            lane.group.engine.poll()
        lanes = [e for e in lanes if len(e.group.engine.gpu_failures()) < e.group.roster.size]
        if not lanes:
            return True
        time.sleep(_LONGEST_PAUSE_SECONDS)
    return not any(lane.communicator and lane.communicator.ABORT_RELEASES_PEERS for lane in lanes)
