"""Messages between the doctor's ranks. MPI's collectives would hang without naming a host."""

import os
import signal
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from ringreduce.doctor.findings import Fault
from ringreduce.launch.request.hosts import some

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")

CHECK_THE_NETWORK = (
    "Let all TCP ports through the firewall between them, or choose another network with "
    "ringrun's --network-interface."
)
# Rank 0 does not know a silent rank's host, so it waits for that rank to report the fault first.
_SECONDS_FOR_THE_SILENT = 4
_SECONDS_TO_ANSWER = 2
_TAG = 0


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


def consult(comm: "Intracomm", value: Any, decide: Callable[[list[Any]], _T], seconds: float) -> _T:
    """Rank 0 calls `decide` with every rank's value, and all ranks return its answer."""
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
