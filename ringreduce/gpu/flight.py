"""How far GPU operations have come, and what happens when one cannot end.

A result is handed to the caller's stream before it is complete. If NCCL is aborted after that, the
stream goes on with whatever is in memory. So a failure raises only while no unfinished result has
been handed over, and otherwise ends the process.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ringreduce import _native
from ringreduce._native import Ticket
from ringreduce.core import mpi
from ringreduce.core.errors import RankLostError, RingReduceError, StallError
from ringreduce.core.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.stalls import Watch
from ringreduce.gpu import cuda
from ringreduce.gpu.communicator import Communicator

_SPIN_SECONDS = 200e-6
_LONGEST_PAUSE_SECONDS = 1e-3


@dataclass(eq=False)
class Lane:
    """One process set's GPU operations."""

    group: Group
    communicator: Communicator | None = None
    finished: int = 0  # the gpu_number of the last that has ended
    closed: bool = False
    watch: tuple[int, Watch] | None = None  # with what `finished` was when it began


@dataclass(eq=False)
class Launch:
    """One round's operations, on the side stream."""

    lane: Lane
    tickets: list[Ticket]
    size: int
    ready: list[cuda.Event]  # those that it still waits for
    held: list[object] = field(default_factory=list)  # until `done` fires
    done: cuda.Event = None
    handed_over: bool = False


class Flight:
    """Shared by callers and the NCCL thread."""

    def __init__(self) -> None:
        self.launches: deque[Launch] = deque()  # unfinished, oldest first
        self.failure: RingReduceError | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        if self.failure:
            raise type(self.failure)(*self.failure.args) from self.failure.__cause__

    def hand_over(self, launch: Launch, stream: cuda.Stream) -> None:
        """Make `stream` wait for the results."""
        with self._lock:
            self.check()
            launch.handed_over = True
        stream.wait_event(launch.done)

    def keep_deadline(self, lane: Lane, ticket: Ticket, closing: bool = False) -> None:
        """Call this often while waiting. Any of the set's operations ending counts as progress."""
        self.check()
        finished, group = lane.finished, lane.group
        if finished >= ticket.gpu_number and not closing:
            return
        if lane.watch is None or lane.watch[0] != finished:
            lane.watch = finished, Watch(group.roster, group.settings)
        try:
            lane.watch[1].check(group.engine, ticket)
        except (RankLostError, StallError) as error:
            self.fail(error, lane)
            self.check()

    def wait(
        self, lane: Lane, ticket: Ticket, is_over: Callable[[], bool], closing: bool = False
    ) -> None:
        start = time.monotonic()
        while not is_over():
            self.keep_deadline(lane, ticket, closing)
            waited = time.monotonic() - start
            time.sleep(0 if waited < _SPIN_SECONDS else min(waited / 8, _LONGEST_PAUSE_SECONDS))
        self.check()  # an abort fires events too

    def fail(self, error: RingReduceError, lane: Lane | None) -> None:
        """No GPU operation of any set works after this, since they share one stream."""
        with self._lock:
            if self.failure:
                return
            self.failure = error
            logger.error("%s", error)  # there may be no caller left to raise it in
            with suppress(RuntimeError):  # a device that has failed gives no data to anyone
                if any(e.handed_over and not cuda.has_fired(e.done) for e in list(self.launches)):
                    _native.end_process(
                        "ringreduce: ending the job, because a stream is waiting for an unfinished "
                        "result and would go on with wrong data"
                    )
        mpi.abort_at_exit()
        if lane:
            lane.group.engine.abandon(str(error))
