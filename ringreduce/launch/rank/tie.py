"""Ties a process to its parent, so that it ends even if the parent is killed outright."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def tie_to_parent(parent: int, death_signal: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(death_signal))
    if os.getppid() != parent:  # The parent has already ended.
        os._exit(1)


def main(arguments: list[str]) -> None:
    """Tie this process, then exec a command. A parent with threads cannot safely use preexec_fn."""
    parent, *command = arguments
    tie_to_parent(int(parent), signal.SIGTERM)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
