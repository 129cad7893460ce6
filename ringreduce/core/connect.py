"""Finds out where the ranks are and links them, by shared memory where it can."""

import os
import socket
import tempfile
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from ringreduce import _native
from ringreduce._version import __version__
from ringreduce.core import mpi
from ringreduce.core.errors import RingReduceError
from ringreduce.core.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_SHARED_MEMORY_DIRECTORY = "/dev/shm"


def connect_alone(settings: Settings) -> Group:
    engine = _native.Engine.over_shared_memory(-1, 0, 1, False)
    return Group(engine, Roster(0, [socket.gethostname()], [0]), settings, "none")


def connect(comm: "Intracomm", settings: Settings) -> Group:
    """Collective over `comm`, which the group then has to itself."""
    from mpi4py import MPI

    if comm.size == 1:
        return connect_alone(settings)
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    neighbours, cores = zip(*host.allgather((comm.rank, os.sched_getaffinity(0))), strict=True)
    host.Free()
    crowded = len(neighbours) > len(set().union(*cores))

    own = (__version__, socket.gethostname(), min(neighbours), settings.shared_memory)
    versions, hostnames, leaders, willing = zip(*comm.allgather(own), strict=True)
    roster = Roster(comm.rank, hostnames, leaders)
    _check_versions(versions, roster)

    if roster.local_size == roster.size and all(willing):
        engine = _over_shared_memory(comm, roster, crowded)
        if engine:
            return Group(engine, roster, settings, "shared memory")
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    engine = _native.Engine.over_mpi(mpi.native_communicator(comm), comm.rank, comm.size, crowded)
    return Group(engine, roster, settings, "MPI")


def _check_versions(versions: tuple[str, ...], roster: Roster) -> None:
    if len(set(versions)) > 1:
        found = "; ".join(
            f"{version} for {roster.name(r for r, v in enumerate(versions) if v == version)}"
            for version in sorted(set(versions))
        )
        raise RingReduceError(f"Install the same version of ringreduce everywhere. Found {found}.")


def _over_shared_memory(comm: "Intracomm", roster: Roster, crowded: bool) -> _native.Engine | None:
    """Map one file on all ranks. If any cannot, say so once and return None on all."""
    size = _native.shared_memory_bytes(roster.size)
    engine = path = problem = None
    with ExitStack() as cleanup:
        if roster.rank == 0:
            try:
                path = _reserve(size, cleanup)
            except OSError as error:
                problem = error.strerror
        path = comm.bcast(path)
        if path:
            try:
                fd = os.open(path, os.O_RDWR)
                cleanup.callback(os.close, fd)
                engine = _native.Engine.over_shared_memory(fd, roster.rank, roster.size, crowded)
            except (OSError, RuntimeError) as error:
                problem = str(error)
        problems = {rank: text for rank, text in enumerate(comm.allgather(problem)) if text}
    if not problems:
        return engine
    if roster.rank == 0:
        logger.warning(
            "%s could not get %.1f MiB of shared memory in %s (%s), so data goes through MPI, "
            "which is slower. In Docker, raise --shm-size.",
            roster.name(problems),
            size / 2**20,
            _SHARED_MEMORY_DIRECTORY,
            next(iter(problems.values())),
        )
    return None


def _reserve(size: int, cleanup: ExitStack) -> str:
    fd, path = tempfile.mkstemp(prefix="ringreduce-", dir=_SHARED_MEMORY_DIRECTORY)  # owner only
    cleanup.callback(_remove, path)
    cleanup.callback(os.close, fd)
    # A page that was not reserved is a SIGBUS when the file system turns out to be full.
    os.posix_fallocate(fd, 0, size)
    return path


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):  # systemd clears /dev/shm when its user logs out
        os.unlink(path)
