"""Starts and stops the job's timeline; csrc/operations/timeline.h records and writes it."""

import os
import time

from ringreduce._native import Timeline
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import signal
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.terms import Terms


class Recording:
    def __init__(self, timeline: Timeline, world: Group) -> None:
        self._timeline = timeline
        self._world = world
        self._running = False
        self._fd = -1
        self._path = ""

    def start(self, path: str | os.PathLike[str], mark_cycles: bool) -> None:
        """Every rank must call this, but only rank 0 uses `path`."""
        self.stop()
        world, roster = self._world, self._world.roster
        with world.refusing(Kind.BARRIER):
            self._path = os.fspath(path)
            if roster.rank == 0:
                # The file is emptied only once all ranks have agreed to start.
                self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            signal(world, Kind.BARRIER, terms=Terms("start_timeline"))
            if roster.rank == 0:
                self._timeline.open(self._fd)
            # Ranks on one host share a clock. Hosts agree to within the barrier's latency.
            clocks = gather_objects(world, time.monotonic_ns(), "start_timeline")
        except BaseException:
            self.close()
            raise
        origin = clocks[roster.leaders[roster.rank]]
        self._timeline.start(roster.rank, roster.name_self(), origin, bool(mark_cycles))
        self._running = True

    def stop(self) -> None:
        """Every rank must call this. The barrier carries the last events to rank 0."""
        if self._running:
            self._timeline.stop()
            signal(self._world, Kind.BARRIER, terms=Terms("stop_timeline"))
            self.close()

    def close(self) -> None:
        self._running = False
        self._timeline.stop()
        if error := self._timeline.close():
            logger.warning("the timeline %r is incomplete: %s", self._path, os.strerror(error))
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
