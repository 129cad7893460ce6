"""A worker's line to its coordinator, which gives it a rendezvous for each elastic job."""

import os
import queue
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ringreduce.core.bootstrap.tcp import addresses, wire
from ringreduce.core.bootstrap.tcp.handshake import Address, dial, digest_of
from ringreduce.core.bootstrap.tcp.meeting import Attendee
from ringreduce.core.bootstrap.tcp.rendezvous import Directory, TcpRendezvous
from ringreduce.core.bootstrap.tcp.switchboard import Switchboard, address_of, listen_at
from ringreduce.core.errors import RankLostError, RingReduceError, StallError
from ringreduce.core.process import ending
from ringreduce.core.process.invitation import LAUNCHER_VARIABLE, WORKER_VARIABLE, Invitation
from ringreduce.core.process.launched import LaunchedPolicy, report_arrival
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings

_SECONDS_TO_CONNECT = 30
# With these, a launcher whose host has vanished is given up after ten minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 30, socket.TCP_KEEPCNT: 18}


class Enrolment(LaunchedPolicy):
    """It is also the process's policy: a job that fails is no reason for the process to fail."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.number, self.slot = map(int, os.environ[WORKER_VARIABLE].split())
        self.wants_change = False
        self.is_newcomer = False  # It has started after training began, and has no state yet.
        self.job_number = 0
        self._settings, self._secret, self._pid = (
            settings,
            os.fsencode(settings.secret),
            os.getpid(),
        )
        self._has_joined = False
        self._answers: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # This guards the next three, which the thread uses too.
        self._broken: str | None = None
        self._directory: Directory | None = None
        self._abandon: Callable[[str], None] | None = None
        report_arrival()
        self._wire = wire.Wire(self._call())
        # A data loader's copy of the socket would hide this process's death.
        os.register_at_fork(after_in_child=self._wire.connection.close)
        threading.Thread(target=self._listen, name="ringreduce news", daemon=True).start()

    def say(self, *message: object) -> None:
        self._wire.say(*message)

    def ask_for_job(self, commit: list[int] | None, error: BaseException | None = None) -> None:
        """Call this once the last job is closed, and then `next_job`."""
        with self._lock:
            directory, self._directory, self._abandon = self._directory, None, None
        text = error and f"{type(error).__name__}: {error}"
        self.say(wire.READY, commit, text, isinstance(error, StallError))
        if directory:
            directory.broken = directory.broken or "the job has ended"
            directory.board.close()

    def next_job(self) -> TcpRendezvous | Roster:
        """Wait for a job. A newcomer in init() gets only the place that it can expect."""
        word, *details = self._await(wire.INVITED, wire.ALONE, wire.DISMISSED)
        if word == wire.DISMISSED:
            raise SystemExit(0)
        if word == wire.ALONE:
            self.is_newcomer, (rank, hosts) = True, details
            return Roster(rank, range(len(hosts)), hosts, [*map(hosts.index, hosts)], {}, self.slot)
        self.job_number, address, is_on_one_host = details
        invited = Invitation(0, 0, address, 0, is_on_one_host, True)
        with ExitStack() as on_failure:
            host = addresses.own_address(invited, self._settings.interface, address)
            listener = on_failure.enter_context(listen_at(host))
            own = Attendee(0, socket.gethostname(), addresses.machine(), *address_of(listener))
            self.say(wire.LISTENING, self.job_number, own)
            rank, entries, salt = self._expect(wire.FORMED)
            on_failure.pop_all()
        key, everyone = digest_of(salt, self._secret), [Attendee(*each) for each in entries]
        directory = Directory(rank, everyone, Switchboard(listener, key), key, self.slot)
        with self._lock:
            self._directory, directory.broken = directory, self._broken
        if not self._has_joined:
            self._has_joined = True
            self.ranks_met(self.number, len(everyone), title="worker")
        return TcpRendezvous(directory, range(len(everyone)), "everyone")

    def when_broken(self, abandon: Callable[[str], None]) -> None:
        """Have `abandon` called, perhaps by another thread, once the present job cannot go on."""
        with self._lock:
            self._abandon = abandon
            if self._broken:
                abandon(self._broken)

    def finish(self) -> None:
        """Return if all workers of the job have come here, and else raise on all."""
        self.say(wire.FINISHED, self.job_number)
        self._expect(wire.DONE)

    def job_failed(self) -> None:
        pass

    def exiting(self) -> None:
        if os.getpid() == self._pid:
            self.say(wire.EXITING)

    def _call(self) -> socket.socket:
        host, port = os.environ[LAUNCHER_VARIABLE].split()
        address = Address(host, int(port))
        try:
            call = dial(address, self._secret, self.number, wire.PURPOSE, _SECONDS_TO_CONNECT)
        except OSError as error:
            raise RingReduceError(
                f"worker {self.number} cannot reach its launcher at {address} ({error}). Check "
                "that no firewall is between them."
            ) from None
        call.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for option, value in _KEEPALIVE.items():
            call.setsockopt(socket.IPPROTO_TCP, option, value)
        return call

    def _expect(self, word: str) -> list[Any]:
        heard, *details = self._await(word, wire.BROKEN)
        if heard == wire.BROKEN:
            raise RankLostError(f"worker {self.number} cannot go on: {details[0]}")
        return details

    def _await(self, *words: str) -> list[Any]:
        """The coordinator keeps the deadline."""
        while (message := self._answers.get())[0] not in words:
            pass
        return message

    def _listen(self) -> None:
        while (messages := self._wire.hear()) is not None:
            for message in messages:
                self._take(*message)
                self._answers.put(message)
        ending.kill_now(f"ringreduce: worker {self.number} is no longer part of the job; ending it")

    def _take(self, word: str, *details: Any) -> None:
        with self._lock:
            if word == wire.CHANGE:
                self.wants_change = True
            elif word == wire.INVITED:
                self.wants_change, self._broken = False, None
            elif word == wire.BROKEN:
                (self._broken,) = details
                if self._directory:
                    self._directory.broken = self._broken
                if self._abandon:
                    self._abandon(details[0])
