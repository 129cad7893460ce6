"""The steps of `ringreduce doctor`, within a job."""

import contextlib
import os
import socket
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ringreduce.core.bootstrap.mpi import library
from ringreduce.core.bootstrap.mpi.rendezvous import MpiRendezvous
from ringreduce.core.bootstrap.start import meet_everyone
from ringreduce.core.bootstrap.tcp.rendezvous import TcpRendezvous
from ringreduce.core.errors import RingReduceError
from ringreduce.core.process.ending import kill_after
from ringreduce.core.settings import read_settings
from ringreduce.doctor.allreduces import check_allreduce, job_of
from ringreduce.doctor.facts import HostFacts, table
from ringreduce.doctor.findings import Fault, Finding, examine
from ringreduce.doctor.launchers import CHECK_THE_NETWORK
from ringreduce.doctor.links import check_links, hosts_out_of_reach
from ringreduce.doctor.messages import (
    Messenger,
    MpiMessenger,
    NoMessenger,
    TcpMessenger,
)
from ringreduce.job.lifecycle import shutdown
from ringreduce.launch.cluster.probe import this_machine
from ringreduce.launch.request.hosts import some

_LINES_SHOWN = 12
_SECONDS_TO_CONNECT = 2


class Examination:
    """Every rank runs this, but only rank 0 collects the findings and prints."""

    def __init__(self, facts: HostFacts, seconds: float) -> None:
        self._seconds = seconds
        self._findings: list[Finding] = []
        self._comm = self._meet(facts)
        is_mpis = isinstance(self._comm, MpiMessenger)
        self._facts = replace(facts, mpi=library.name()) if is_mpis else facts

    def run(self) -> list[Finding] | None:
        comm, seconds = self._comm, self._seconds
        with self._step("reaching rank 0"):
            leaders, with_gpus, hosts = comm.consult(self._facts, self._compare_hosts, seconds)
        with self._step("checking the links", 3 + 3 * len(leaders)):
            self._findings += check_links(comm, leaders, seconds)
            is_broken = any(finding.is_fault for finding in self._findings)
            is_broken = comm.consult(None, lambda _: is_broken, seconds)
        if not is_broken:
            self._check_allreduces(hosts, with_gpus)
        return self._findings if comm.rank == 0 else None

    def _meet(self, facts: HostFacts) -> Messenger:
        barred, silent = hosts_out_of_reach(min(self._seconds, _SECONDS_TO_CONNECT))
        if barred and not this_machine().has_rdma:  # MPI would abort, with an obscure message.
            print(table([facts]))
            raise Fault(
                f"there is no route between {facts.host} and {some(barred)}", CHECK_THE_NETWORK
            )
        # Some MPIs connect all hosts as they start, and hang if they cannot. A host that knows a
        # likely cause gets a shorter deadline, so that its message comes first.
        doubtful = some(barred + silent)
        cause = f", and TCP does not pass between {facts.host} and {doubtful}" if doubtful else ""
        with self._step(f"starting the job{cause}", 1 if doubtful else 3):
            try:
                everyone = meet_everyone("doctor", read_settings(os.environ), shutdown)
                if isinstance(everyone, TcpRendezvous):
                    return TcpMessenger(everyone)
                world = library.start(shutdown) if isinstance(everyone, MpiRendezvous) else None
                return MpiMessenger(world) if world else NoMessenger()
            except RingReduceError as error:
                raise Fault(f"the job does not start on {facts.host}", str(error)) from None

    def _compare_hosts(self, by_rank: list[HostFacts]) -> tuple[dict[int, str], bool, list[int]]:
        """Return the hosts' names by their lowest ranks, whether all have GPUs, and the lowest rank
        on each rank's host."""
        places = [(facts.host, facts.addresses) for facts in by_rank]
        counts = {places.index(place): count for place, count in Counter(places).items()}
        hosts = {rank: replace(by_rank[rank], ranks=count) for rank, count in counts.items()}
        print(table(list(hosts.values())), end="\n\n", flush=True)
        self._findings += examine(list(hosts.values()))
        names = {rank: facts.host for rank, facts in hosts.items()}
        return names, all(facts.gpus for facts in by_rank), list(map(places.index, places))

    def _check_allreduces(self, hosts: list[int], with_gpus: bool) -> None:
        comm, seconds, line = self._comm, 3 * self._seconds, None
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[comm.rank]]
        with self._step("the allreduce within a host", 7):
            if len(neighbours) > 1:
                with job_of(neighbours, seconds):
                    line = check_allreduce(f"allreduce within {self._facts.host}")
            lines = comm.consult(line if comm.rank == neighbours[0] else None, list, 2 * seconds)
            self._show([line for line in lines if line][:_LINES_SHOWN])
        with self._step("the allreduces over all ranks", 10), job_of(None, seconds):
            if len(set(hosts)) > 1:
                self._show([check_allreduce("allreduce over all hosts")])
            if with_gpus:
                self._show([check_allreduce("GPU allreduce", on_gpu=True)])

    def _show(self, lines: list[str]) -> None:
        if self._comm.rank == 0 and lines:
            print(*lines, sep="\n", flush=True)

    @contextlib.contextmanager
    def _step(self, what: str, timeouts: int = 3) -> Iterator[None]:
        """Report it if the messages themselves block or fail, which a step cannot catch."""
        host, seconds = socket.gethostname(), timeouts * self._seconds + 5
        stuck = Finding(f"{host} has been stuck for {seconds} s in {what}", CHECK_THE_NETWORK)
        try:
            with kill_after(seconds, f"ringreduce: {stuck}"):
                yield
        except RuntimeError as error:  # mpi4py's errors are of this type.
            cause = " ".join(str(error).split())[:300]
            raise Fault(f"{host} failed in {what} ({cause})", CHECK_THE_NETWORK) from None
