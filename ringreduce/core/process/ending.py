"""Every way in which ringreduce ends this process, or changes how it ends.

A job that fails only raises errors. What that means for the process is the `policy`, which is set
for the launcher that started it. Besides, a call that cannot be interrupted has a deadline, at
which the process is killed.
"""

import atexit
import functools
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType

from ringreduce import _native
from ringreduce.core.errors import RankLostError
from ringreduce.core.process.environment import was_launched
from ringreduce.core.settings import Settings

_SECONDS_FOR_THE_LOST_RANK = 0.75
_SECONDS_FOR_OTHER_THREADS = 2
_SECONDS_FOR_EXIT_HANDLERS = 60
# Ranks take seconds to start even when all is well.
_LEAST_WARNING_SECONDS = 20
_LEAST_TIMEOUT_SECONDS = 60


class Policy:
    """The default does nothing, which suits a process that no other process waits for."""

    rolls_back = False  # The program will throw away all that it computes in a job that fails.

    def job_opened(self, size: int) -> None:
        """All ranks of a new job have met."""

    def job_failed(self) -> None:
        """Other ranks may be stuck, and never come to an orderly end."""

    def program_failed(self, who: str) -> None:
        """An exception was not caught, and has been printed."""

    def exiting(self) -> None:
        """Python is about to exit, and no job is open."""


policy = Policy()
_watchdogs: list[_native.Watchdog] = []


def set_policy(chosen: Policy) -> None:
    global policy
    policy = chosen


@functools.cache
def watch_exit(leave: Callable[[], None], abandon: Callable[[], str]) -> None:
    """Call `leave` at exit or, after an uncaught exception, `abandon`, which names this rank."""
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
        policy.job_failed()
        report(kind, error, traceback)
        who = abandon()
        policy.program_failed(who)
        if was_launched():
            _do_not_linger(who)

    sys.excepthook = on_uncaught
    atexit.register(lambda: policy.exiting())  # Handlers run in reverse, so this follows `leave`.
    atexit.register(leave)


def _do_not_linger(who: str) -> None:
    """Limit how long a failed rank waits for its threads and children, as the job waits too."""

    def limit(seconds: float, what: str) -> None:
        text = f"ringreduce: {who} failed, and its {what} have not ended; ending the job"
        _watchdogs[:] = [_native.Watchdog(0, "", seconds, text)]

    def after_the_threads() -> None:
        limit(_SECONDS_FOR_EXIT_HANDLERS, "exit handlers")
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.terminate()

    limit(_SECONDS_FOR_OTHER_THREADS, "other threads")
    atexit.register(after_the_threads)


@contextmanager
def kill_after(
    seconds: float, text: str, warn_after: float = 0, warning: str = ""
) -> Iterator[None]:
    """Print the text and kill the process, if the block takes that long. 0 seconds is never."""
    watchdog = _native.Watchdog(warn_after, warning, seconds, text)
    try:
        yield
    finally:
        watchdog.cancel()


def start_limits(settings: Settings) -> tuple[float, float]:
    """Return the seconds before the warning and the failure, for ranks that have yet to meet."""
    return (
        settings.stall_warning and max(settings.stall_warning, _LEAST_WARNING_SECONDS),
        settings.timeout and max(settings.timeout, _LEAST_TIMEOUT_SECONDS),
    )


def deadline(call: str, settings: Settings) -> AbstractContextManager[None]:
    """Limit a wait in a rendezvous, which cannot be interrupted and cannot tell who is missing."""
    who = f"ringreduce: process {os.getpid()} on {socket.gethostname()}"
    hint = f"s in {call} for the other ranks. Check that each is running and calls {call}."
    warning, timeout = start_limits(settings)
    failure = f"{who} gave up after waiting {timeout:g} {hint}"
    return kill_after(timeout, failure, warning, f"{who} has waited {warning:g} {hint}")


# This is `kill_after` for a thread that makes many such calls, at far less cost for each.
CallGuard = _native.CallGuard
# This prints a text and kills the process. Use it when going on could spread wrong data.
kill_now = _native.end_process
