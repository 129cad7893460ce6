"""How a process ends if a launcher has started it as a rank, and what it tells ringrun."""

import contextlib
import functools
import os
import socket

from ringreduce import _native
from ringreduce.core.process.ending import Policy
from ringreduce.core.process.environment import launcher_pid, report_pipe


class LaunchedPolicy(Policy):
    """After a failed job the process exits with a failure, so that the launcher ends the others."""

    def __init__(self) -> None:
        self._world_size = 1
        self._must_abort = False

    def ranks_met(
        self, rank: int, size: int, mpi: _native.MpiCommunicator | None = None, title: str = "rank"
    ) -> None:
        self._world_size, pipe = size, _pipe()
        _native.end_rank_at_exit(mpi, f"{title} {rank} on {socket.gethostname()}", pipe)
        report("joined")

    def job_opened(self, size: int) -> None:
        if self._world_size > 1:
            _end_with_launcher(self)
        if size == self._world_size:
            self._must_abort = False  # Whatever failed before, no rank is stuck now.

    def job_failed(self) -> None:
        self._must_abort = True

    def exiting(self) -> None:
        if self._must_abort:
            _native.abort_job_at_exit()

    def launchers_files(self) -> list[str]:
        """Return what the launcher would have cleared away, had it not been killed."""
        return []


@functools.cache
def report_arrival() -> None:
    """Call this before waiting for the other ranks. ringrun then sends signals to this process."""
    report(f"arriving {os.getpid()}")


def report(line: str) -> None:
    """Write one of the lines that launch/rank/protocol.py lists, if ringrun started this rank."""
    with contextlib.suppress(OSError):
        os.write(_pipe(), f"{line}\n".encode())


@functools.cache
def _pipe() -> int:
    pipe = report_pipe()
    return -1 if pipe is None else pipe


@functools.cache
def _end_with_launcher(policy: LaunchedPolicy) -> None:
    """The ranks of Open MPI and torchrun would outlive a launcher that is killed."""
    with contextlib.suppress(OSError, AttributeError):  # pidfd_open needs Linux 5.3.
        if pid := launcher_pid():
            _native.end_with_launcher(os.pidfd_open(pid), policy.launchers_files())
