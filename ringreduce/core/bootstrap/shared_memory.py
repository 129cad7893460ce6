"""Links the ranks of one host through a file in /dev/shm."""

import os
import secrets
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
    # All know the name before there is a file, so any rank that lives can remove it.
    path = gather(f"{_DIRECTORY}/ringreduce-{secrets.token_hex(16)}")[0]

    def open_with(flags: int) -> int:
        opened.callback(os.close, fd := os.open(path, os.O_RDWR | flags, 0o600))
        return fd

    try:
        fd, problem = _attempt(lambda: open_with(os.O_CREAT | os.O_EXCL) if rank == 0 else None)
        if not gather(problem)[0] and rank:
            fd, problem = _attempt(lambda: open_with(0))
        return fd, _by_rank(gather(problem))
    finally:
        with suppress(OSError):  # Another rank has removed it, or owns it.
            os.unlink(path)


def _attempt(step: Callable[[], _T]) -> tuple[_T | None, str | None]:
    try:
        return step(), None
    except (OSError, RuntimeError) as error:
        return None, getattr(error, "strerror", None) or str(error)


def _by_rank(problems: list[str | None]) -> dict[int, str]:
    return {rank: text for rank, text in enumerate(problems) if text}
