"""Links the ranks of one host through a file in /dev/shm."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar, cast

import numpy as np

from ringreduce import _native
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.notices import logger
from ringreduce.core.roster import Roster

_DIRECTORY = "/dev/shm"
_T = TypeVar("_T")


def memory_for_links(rendezvous: Rendezvous, roster: Roster) -> _native.SharedMemory | None:
    """Every rank of the host must call this. If one cannot map the memory, all get None."""
    size = _native.shared_memory_bytes(roster.size)

    def attach(fd: int) -> _native.SharedMemory:
        os.posix_fallocate(fd, 0, size)
        return _native.SharedMemory(fd, roster.size)

    rendezvous.share(None)  # No file is made if a rank has been lost already.
    fallback = f"data goes through {rendezvous.NETWORK}, which is slower"
    return map_together(rendezvous.share, roster, attach, size, fallback)


def map_together(
    gather: Callable[[Any], list[Any]],
    roster: Roster,
    attach: Callable[[int], _T],
    size: int,
    fallback: str,
) -> _T | None:
    """Map one file on all ranks. If any cannot, say so once and return None on all.

    Call it once all ranks have arrived: a job that ends while the file has a name leaves it behind.
    `attach` gets the file empty. The ranks must reserve all its pages, since using an unreserved
    one raises SIGBUS if the file system turns out to be full.
    """
    mapping = None
    with ExitStack() as opened:
        fd, problems = _open_together(gather, roster.rank, opened)
        if not problems:
            mapping, problem = _attempt(lambda: attach(cast(int, fd)))
            problems = _by_rank(gather(problem))
    if not problems:
        return mapping
    if roster.rank == 0:
        logger.warning(
            "%s could not get %.1f MiB of shared memory in %s (%s), so %s. In Docker, raise "
            "--shm-size.",
            roster.name(problems),
            size / 2**20,
            _DIRECTORY,
            next(iter(problems.values())),
            fallback,
        )
    return None


def readable_pids(rendezvous: Rendezvous) -> list[int]:
    """Every rank's process id, or none unless all may read each other's memory."""
    # Read a random token back, since in another container the id may be some other process's.
    token = np.frombuffer(os.urandom(16), np.uint8)
    everyone = rendezvous.share((os.getpid(), token.ctypes.data, token.tobytes()))
    readable = all(_native.read_process(pid, at, len(text)) == text for pid, at, text in everyone)
    return [pid for pid, _, _ in everyone] if all(rendezvous.share(readable)) else []


def _open_together(
    gather: Callable[[Any], list[Any]], rank: int, opened: ExitStack
) -> tuple[int | None, dict[int, str]]:
    """Open one empty file on all ranks and unlink it. Also return what failed on each rank."""
    path = fd = problem = None
    with ExitStack() as named:
        if rank == 0:
            path, problem = _attempt(lambda: _create(named))
        if first := gather(path)[0]:
            # Every rank unlinks it, so that none reserves pages while it still has a name.
            named.callback(_remove, first)
            fd, problem = _attempt(lambda: os.open(first, os.O_RDWR))
        if fd is not None:
            opened.callback(os.close, fd)
        return fd, _by_rank(gather(problem))


def _attempt(step: Callable[[], _T]) -> tuple[_T | None, str | None]:
    try:
        return step(), None
    except (OSError, RuntimeError) as error:
        return None, getattr(error, "strerror", None) or str(error)


def _by_rank(problems: list[str | None]) -> dict[int, str]:
    return {rank: text for rank, text in enumerate(problems) if text}


def _create(cleanup: ExitStack) -> str:
    fd, path = tempfile.mkstemp(prefix="ringreduce-", dir=_DIRECTORY)  # Only this user may open it.
    cleanup.callback(os.close, fd)  # While it is open, ringrun's keeper can find it.
    cleanup.callback(_remove, path)
    return path


def _remove(path: str) -> None:
    with suppress(FileNotFoundError, PermissionError):  # Another rank removed it, or owns it.
        os.unlink(path)
