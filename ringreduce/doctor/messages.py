"""Messages between the doctor's ranks. MPI's collectives would hang without naming a host."""

import abc
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ringreduce.core.bootstrap.tcp.handshake import dial
from ringreduce.core.bootstrap.tcp.rendezvous import TcpRendezvous
from ringreduce.core.tensors.arrays import Array
from ringreduce.doctor.findings import Fault
from ringreduce.doctor.launchers import CHECK_THE_NETWORK
from ringreduce.launch.request.hosts import some

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")

# Rank 0 does not know a silent rank's host, so it waits for that rank to report the fault first.
_SECONDS_FOR_THE_SILENT = 4
_SECONDS_TO_ANSWER = 2
_TAG, _TRANSFER_TAG = 0, 1

_abandoned: list[Array] = []  # MPI may still use the buffer of a transfer that hangs.


def within(seconds: float, is_done: Callable[[], object]) -> bool:
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        if waited > 1:
            time.sleep(0.001)
        else:
            os.sched_yield()
    return True


class Messenger(abc.ABC):
    rank: int
    size: int

    @abc.abstractmethod
    def consult(self, value: Any, decide: Callable[[list[Any]], _T], seconds: float) -> _T:
        """Rank 0 calls `decide` with every rank's value, and all ranks return its answer."""

    @abc.abstractmethod
    def transfer(self, array: Array, peer: int, is_sending: bool, seconds: float) -> bool:
        """Send or receive the array, and return whether that has ended in time."""


class NoMessenger(Messenger):
    rank, size = 0, 1

    def consult(self, value: Any, decide: Callable[[list[Any]], _T], seconds: float) -> _T:
        return decide([value])

    def transfer(self, array: Array, peer: int, is_sending: bool, seconds: float) -> bool:
        return False


class TcpMessenger(Messenger):
    def __init__(self, everyone: TcpRendezvous) -> None:
        self.rank, self.size = everyone.rank, everyone.size
        self._directory, self._ranks = everyone.directory, everyone.subgroup(range(self.size))
        self._connections: dict[int, socket.socket] = {}

    def consult(self, value: Any, decide: Callable[[list[Any]], _T], seconds: float) -> _T:
        values = self._ranks.share(value)
        answer: _T = self._ranks.share(decide(values) if self.rank == 0 else None)[0]
        return answer

    def transfer(self, array: Array, peer: int, is_sending: bool, seconds: float) -> bool:
        data, directory, seconds = array.data.cast("B"), self._directory, max(seconds, 0.001)
        with contextlib.suppress(OSError, KeyError):
            if peer not in self._connections and peer < self.rank:
                address = directory.everyone[peer].address
                self._connections[peer] = dial(address, directory.key, self.rank, "doctor", seconds)
            elif peer not in self._connections:
                self._connections |= directory.board.answer("doctor", [peer], seconds)
            connection = self._connections[peer]
            connection.settimeout(seconds)
            move = connection.send if is_sending else connection.recv_into
            while data and (moved := move(data)):
                data = data[moved:]
        return not data


class MpiMessenger(Messenger):
    def __init__(self, comm: "Intracomm") -> None:
        self._comm, self.rank, self.size = comm, comm.rank, comm.size

    def transfer(self, array: Array, peer: int, is_sending: bool, seconds: float) -> bool:
        request = (self._comm.Isend if is_sending else self._comm.Irecv)(array, peer, _TRANSFER_TAG)
        if not (has_ended := within(seconds, request.Test)):
            _abandoned.append(array)
        return has_ended

    def consult(self, value: Any, decide: Callable[[list[Any]], _T], seconds: float) -> _T:
        comm = self._comm
        if comm.rank != 0:
            sent = comm.isend((comm.rank, value), 0, _TAG)
            if not within(seconds + _SECONDS_TO_ANSWER, lambda: comm.iprobe(0, _TAG)):
                problem = f"nothing passes between {socket.gethostname()} and the host of rank 0"
                raise Fault(problem, CHECK_THE_NETWORK)
            sent.wait()
            if (reply := comm.recv(source=0, tag=_TAG)) is None:
                signal.pause()  # The fault is elsewhere, and whoever reports it ends the job.
            answer: _T = reply[0]
            return answer

        values = {0: value}

        def have_all_come() -> bool:
            while message := comm.improbe(tag=_TAG):
                values.update([message.recv()])
            return len(values) == comm.size

        if not within(seconds, have_all_come):
            for rank in values.keys() - {0}:  # This keeps them from blaming their own links.
                comm.send(None, rank, _TAG)
            time.sleep(_SECONDS_FOR_THE_SILENT)
            silent = some(sorted(set(range(comm.size)) - set(values)))
            problem = f"nothing reaches {socket.gethostname()} from rank {silent}"
            raise Fault(problem, CHECK_THE_NETWORK)
        answer = decide([values[rank] for rank in range(comm.size)])
        for rank in range(1, comm.size):
            comm.send([answer], rank, _TAG)
        return answer
