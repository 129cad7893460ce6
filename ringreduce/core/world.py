"""The job as a whole: joining it, leaving it, and this rank's place in it."""

import atexit
import functools
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING

from ringreduce import _native
from ringreduce.core import mpi, notices
from ringreduce.core.connect import connect, connect_alone
from ringreduce.core.errors import RingReduceError, StallError
from ringreduce.core.group import Group
from ringreduce.core.settings import Settings, read_settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_group: Group | None = None
_comm: "Intracomm | None" = None
_crashed = False


def init() -> None:
    """Join the job. Every rank calls this before anything else; further calls do nothing.

    Without a launcher the job has one rank, and needs no MPI.
    """
    global _group, _comm
    if _group is not None:
        return
    settings = read_settings(os.environ)
    notices.configure(settings.log_level)
    _watch_exit()
    with _deadline(settings):
        everyone = mpi.start(before_finalize=shutdown) if mpi.is_wanted() else None
        _comm = None if everyone is None else everyone.Dup()
        _group = connect_alone(settings) if _comm is None else connect(_comm, settings)
    notices.logger.info(
        "%s joined a job of %d; link: %s; kernels: %s",
        _group.roster.name_self(),
        _group.roster.size,
        _group.link,
        _native.instruction_set(),
    )


def shutdown() -> None:
    """Leave the job; collectives on the other ranks then raise RankLostError. Runs at exit."""
    global _group, _comm
    group, comm, _group, _comm = _group, _comm, None, None
    if group is None:
        return
    try:
        group.finish(group.engine.leave(), None)
    except BaseException as error:
        group.engine.abandon("it was shut down")
        mpi.abort_at_exit()
        # A failure from before has been raised already.
        if isinstance(error, StallError) or not isinstance(error, RingReduceError):
            raise
    else:
        if comm is not None:
            comm.Free()


def is_initialized() -> bool:
    """Has `init` been called, with no `shutdown` since?"""
    return _group is not None


def world() -> Group:
    if _group is None:
        raise ValueError("ringreduce has not been initialized; call ringreduce.init() first")
    return _group


def rank() -> int:
    """This process's number in the job, from 0 to `size() - 1`."""
    return world().roster.rank


def size() -> int:
    """The number of ranks in the job."""
    return world().roster.size


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return world().roster.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return world().roster.local_size


def cross_rank() -> int:
    """This host's number among the hosts that have a rank with this `local_rank()`."""
    return world().roster.cross_rank


def cross_size() -> int:
    """The number of hosts that have a rank with this `local_rank()`."""
    return world().roster.cross_size


@contextmanager
def _deadline(settings: Settings) -> Iterator[None]:
    """MPI's start-up cannot be interrupted, and cannot tell who is missing."""
    who = f"ringreduce: process {os.getpid()} on {socket.gethostname()}"
    hint = "for the other ranks. Check that each has started and calls ringreduce.init()."
    watchdog = _native.Watchdog(
        settings.stall_warning,
        f"{who} has waited {settings.stall_warning:g} s in init() {hint}",
        settings.timeout,
        f"{who} gave up after waiting {settings.timeout:g} s in init() {hint}",
    )
    try:
        yield
    finally:
        watchdog.cancel()


@functools.cache
def _watch_exit() -> None:
    report = sys.excepthook

    def note_crash(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        global _crashed
        _crashed = not (hasattr(sys, "ps1") or sys.flags.inspect)  # a prompt carries on
        report(kind, error, traceback)

    sys.excepthook = note_crash
    atexit.register(_at_exit)
    os.register_at_fork(after_in_child=_forget)


def _at_exit() -> None:
    if not _crashed:
        shutdown()
        return
    # Leaving in good order would only make the other ranks bury this error under theirs.
    if _group is not None:
        _group.engine.abandon("the program has failed")
    mpi.abort_at_exit()


def _forget() -> None:
    """A forked child is not a rank, and must not speak for its parent."""
    global _group, _comm
    _group = _comm = None
    atexit.unregister(_at_exit)
