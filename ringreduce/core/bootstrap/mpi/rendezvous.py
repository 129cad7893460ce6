"""The rendezvous over an MPI communicator, which also carries data between hosts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from ringreduce._native import SharedMemory, Transport
from ringreduce.core.bootstrap.mpi import library
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.roster import Roster

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# Open MPI makes a subgroup by ordinary messages with this tag, so our links must not use it.
_SUBGROUP_TAG = 32_000
_HANG_UP_TAG = 32_001


class MpiRendezvous(Rendezvous):
    NETWORK = "MPI"

    def __init__(self, comm: "Intracomm") -> None:
        self._comm, self.rank, self.size = comm, comm.rank, comm.size

    @classmethod
    def copy_of(cls, comm: "Intracomm") -> "MpiRendezvous":
        """Duplicate `comm`, so that the program's messages cannot be mistaken for ours."""
        if not comm or comm.Is_inter():
            raise ValueError("comm must be an intracommunicator that has this process in it")
        return cls(comm.Dup())

    def allgather(self, data: bytes) -> list[bytes]:
        return self._comm.allgather(data)

    def subgroup(self, members: Sequence[int]) -> Rendezvous:
        if list(members) == list(range(self.size)):
            return self.copy_of(self._comm)
        whole = self._comm.Get_group()
        part = whole.Incl(members)
        comm = self._comm.Create_group(part, _SUBGROUP_TAG)
        whole.Free()
        part.Free()
        return MpiRendezvous(comm)

    def first_on_host(self) -> int:
        from mpi4py import MPI

        host = cast("Intracomm", self._comm.Split_type(MPI.COMM_TYPE_SHARED))
        first: int = host.bcast(self.rank)
        host.Free()
        return first

    def connect(self, roster: Roster, own_host: SharedMemory | None) -> Transport:
        from mpi4py import MPI

        self._comm.Set_errhandler(MPI.ERRORS_RETURN)
        # Larger packets cost less CPU. But over TCP, Open MPI sends one above 64 KiB only after a
        # reply, which queues behind the data going the other way and leaves the link idle.
        is_limited = roster.spans_hosts and library.name().startswith("Open MPI")
        packet_bytes = 60 << 10 if is_limited else 256 << 10
        native = library.native_communicator(self._comm)
        return Transport.over_mpi(native, self.rank, list(roster.leaders), packet_bytes, own_host)

    def ranks_in(self, communicator: Any) -> list[int]:
        from mpi4py import MPI

        if communicator == MPI.COMM_NULL:
            return []
        theirs, ours = communicator.Get_group(), self._comm.Get_group()
        ranks = theirs.Translate_ranks(None, ours)
        theirs.Free()
        ours.Free()
        if MPI.UNDEFINED in ranks:
            raise ValueError("the communicator has processes that are not in the job")
        return sorted(ranks)

    def hang_up(self) -> None:
        for peer in set(range(self.size)) - {self.rank}:
            self._comm.Isend(b"", peer, _HANG_UP_TAG).Free()

    def hung_up(self) -> list[int]:
        from mpi4py import MPI

        status = MPI.Status()
        has_come = self._comm and self._comm.Iprobe(MPI.ANY_SOURCE, _HANG_UP_TAG, status)
        return [status.source] if has_come else []

    def close(self) -> None:
        self._comm.Free()
