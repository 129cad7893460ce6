"""Finds out where the ranks are and links them, by shared memory where it can."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from ringreduce import _native
from ringreduce._version import __version__
from ringreduce.core import mpi
from ringreduce.core.errors import RingReduceError
from ringreduce.core.gateway import GpuGateway
from ringreduce.core.group import Group
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings
from ringreduce.core.shared_memory import memory_for_links, readable_pids

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


# MPI takes seconds to start even when all is well.
_LEAST_WARNING_SECONDS = 20
_LEAST_TIMEOUT_SECONDS = 60
_NO_SET = -1


class Connector:
    """Makes the groups of one job: first the whole, then any subsets."""

    def __init__(self, comm: "Intracomm | None", settings: Settings) -> None:
        """Collective over `comm`, which it takes over. None is one rank without MPI."""
        self.settings = settings
        self.timeline = _native.Timeline()
        self.gpu = GpuGateway(lambda group: self.twin_of(group, warns=False))
        self._comm = comm
        self._crowded, self._use_shared_memory = False, settings.shared_memory
        self.roster = Roster(0, [0], [socket.gethostname()], [0])
        if comm is not None:
            self._survey(comm)

    def whole(self) -> Group:
        return self._connect(None if self._comm is None else self._comm.Dup(), self.roster, 0)

    def subset(self, members: Sequence[int], set_id: int) -> Group | None:
        """Collective over the job. Ranks pass equal or disjoint lists; None if not a member."""
        included = self.roster.rank in members
        comm = None
        if self._comm is not None:
            from mpi4py import MPI

            comm = cast("Intracomm", self._comm.Split(members[0] if included else MPI.UNDEFINED))
        return self._connect(comm, self.roster.subset(members), set_id) if included else None

    def twin_of(self, group: Group, warns: bool) -> Group:
        """Collective over the group. A second engine for its ranks, of which users see nothing."""
        assert group.comm is not None
        comm = group.comm.Dup()
        engine, link = self._link(comm, group.roster, _native.Timeline(), _NO_SET)
        settings = self.settings if warns else replace(self.settings, stall_warning=0)
        return Group(engine, comm, group.roster, settings, link, self.gpu, _NO_SET)

    def ranks_of(self, comm: "Intracomm") -> list[int]:
        """The job's ranks that are in `comm`."""
        from mpi4py import MPI

        if comm == MPI.COMM_NULL:
            return []
        assert self._comm is not None
        theirs, ours = comm.Get_group(), self._comm.Get_group()
        ranks = theirs.Translate_ranks(None, ours)
        theirs.Free()
        ours.Free()
        if MPI.UNDEFINED in ranks:
            raise ValueError("the communicator has processes that are not in the job")
        return sorted(ranks)

    def close(self) -> None:
        if self._comm is not None:
            self._comm.Free()

    def _survey(self, comm: "Intracomm") -> None:
        from mpi4py import MPI

        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        local = (comm.rank, os.sched_getaffinity(0), os.getpid(), _pid_namespace())
        neighbours, cores, pids, namespaces = zip(*host.allgather(local), strict=True)
        host.Free()
        self._crowded = len(neighbours) > len(set().union(*cores))
        visible = len(set(namespaces)) == 1 and namespaces[0] is not None

        own = (__version__, socket.gethostname(), min(neighbours), self.settings.shared_memory)
        versions, hostnames, leaders, willing = zip(*comm.allgather(own), strict=True)
        known_pids = dict(zip(neighbours, pids, strict=True)) if visible else {}
        self.roster = Roster(comm.rank, range(comm.size), hostnames, leaders, known_pids)
        self._use_shared_memory = all(willing)
        _check_versions(versions, self.roster)

    def _connect(self, comm: "Intracomm | None", roster: Roster, set_id: int) -> Group:
        engine, link = self._link(comm, roster, self.timeline, set_id)
        group = Group(engine, comm, roster, self.settings, link, self.gpu, set_id)
        self.gpu.groups[set_id] = group
        return group

    def _link(
        self, comm: "Intracomm | None", roster: Roster, timeline: _native.Timeline, set_id: int
    ) -> tuple[_native.Engine, str]:
        options = _native.EngineOptions(
            self._crowded, timeline, set_id == 0, self.gpu.sequencer, set_id
        )
        if comm is None or roster.size == 1:
            alone = _native.SharedMemory(-1, 1)
            return _native.Engine.over_shared_memory(alone, 0, [], options), "none"
        memory = self._memory_of_host(comm, roster)
        if memory and not roster.spans_hosts:
            pids = readable_pids(comm)
            engine = _native.Engine.over_shared_memory(memory, roster.rank, pids, options)
            return engine, "shared memory"
        from mpi4py import MPI

        comm.Set_errhandler(MPI.ERRORS_RETURN)
        packet_bytes = mpi.packet_bytes(roster.spans_hosts)
        engine = _native.Engine.over_mpi(
            mpi.native_communicator(comm),
            roster.rank,
            list(roster.leaders),
            packet_bytes,
            memory,
            options,
        )
        return engine, "shared memory and MPI" if memory else "MPI"

    def _memory_of_host(self, comm: "Intracomm", roster: Roster) -> _native.SharedMemory | None:
        """Collective. Each host finds out for itself whether it has any."""
        if not self._use_shared_memory:
            return None
        host = cast("Intracomm", comm.Split(roster.leaders[roster.rank]))
        try:
            return memory_for_links(host, roster.own_host()) if host.size > 1 else None
        finally:
            host.Free()


@contextmanager
def deadline(what: str, settings: Settings) -> Iterator[None]:
    """For MPI's own collectives, which cannot be interrupted and cannot tell who is missing."""
    who = f"ringreduce: process {os.getpid()} on {socket.gethostname()}"
    hint = f"s in {what} for the other ranks. Check that each is running and calls {what}."
    warning = settings.stall_warning and max(settings.stall_warning, _LEAST_WARNING_SECONDS)
    timeout = settings.timeout and max(settings.timeout, _LEAST_TIMEOUT_SECONDS)
    watchdog = _native.Watchdog(
        warning,
        f"{who} has waited {warning:g} {hint}",
        timeout,
        f"{who} gave up after waiting {timeout:g} {hint}",
    )
    try:
        yield
    finally:
        watchdog.cancel()


def _pid_namespace() -> str | None:
    try:
        return (
            os.readlink("/proc/self/ns/pid")
            if os.readlink("/proc/self") == str(os.getpid())
            else None
        )
    except OSError:
        return None


def _check_versions(versions: tuple[str, ...], roster: Roster) -> None:
    if len(set(versions)) > 1:
        found = "; ".join(
            f"{version} for {roster.name(r for r, v in enumerate(versions) if v == version)}"
            for version in sorted(set(versions))
        )
        raise RingReduceError(f"Install the same version of ringreduce everywhere. Found {found}.")
