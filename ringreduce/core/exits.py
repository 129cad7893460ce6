"""Makes the way this process ends the way the job ends."""

import atexit
import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from ringreduce import _native
from ringreduce.core import mpi
from ringreduce.core.errors import RankLostError
from ringreduce.core.launchers import launcher_pid, was_launched

_SECONDS_FOR_THE_LOST_RANK = 0.75
_SECONDS_FOR_OTHER_THREADS = 2
_SECONDS_FOR_EXIT_HANDLERS = 60

_watchdogs: list[_native.Watchdog] = []


@functools.cache
def watch_exit(leave: Callable[[], None], abandon: Callable[[], str]) -> None:
    """`leave` runs at a normal exit. After an uncaught exception, `abandon` says who this is."""
    report, pid = sys.excepthook, os.getpid()

    def on_uncaught(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        at_a_prompt = hasattr(sys, "ps1") or sys.flags.inspect
        # A program may call the hook itself to print an error; then last_value is not set.
        if at_a_prompt or getattr(sys, "last_value", None) is not error or os.getpid() != pid:
            report(kind, error, traceback)
            return
        if isinstance(error, RankLostError):
            # If that rank is exiting with a failure, let it be the one to end the job.
            time.sleep(_SECONDS_FOR_THE_LOST_RANK)
        # Leaving in good order would only make the other ranks bury this error under theirs.
        atexit.unregister(leave)
        mpi.abort_at_exit()
        report(kind, error, traceback)
        who = abandon()
        if mpi.is_ended_by_mpi4py():  # so our exit handler will not get to say it
            print(f"ringreduce: {who} failed; ending the job", file=sys.stderr, flush=True)
        _do_not_linger(who)

    sys.excepthook = on_uncaught
    atexit.register(leave)


@functools.cache
def end_with_launcher() -> None:
    """Open MPI's ranks would outlive a launcher that is killed, and so would its shared memory."""
    with contextlib.suppress(OSError, AttributeError):  # pidfd_open needs Linux 5.3
        if pid := launcher_pid():
            files = _mapped_files(r"(?:sm|vader)_segment\.")
            _native.end_with_launcher(os.pidfd_open(pid), files)


def unlink_mpich_memory() -> None:
    """MPICH removes this file only if the job ends well. All ranks must have mapped it."""
    with contextlib.suppress(OSError):
        for path in _mapped_files("mpich_shm_"):
            os.unlink(path)


def _mapped_files(prefix: str) -> list[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return re.findall(rf"/dev/shm/{prefix}\S+$", mapped, re.MULTILINE)


def _do_not_linger(who: str) -> None:
    """Python waits for other threads and for children before it exits, and the job would too."""

    def limit(seconds: float, what: str) -> None:
        text = f"ringreduce: {who} failed, and its {what} have not ended; ending the job"
        _watchdogs[:] = [_native.Watchdog(0, "", seconds, text)]

    def after_the_threads() -> None:
        limit(_SECONDS_FOR_EXIT_HANDLERS, "exit handlers")
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.terminate()

    if was_launched():
        limit(_SECONDS_FOR_OTHER_THREADS, "other threads")
        atexit.register(after_the_threads)  # the last to be registered runs first
