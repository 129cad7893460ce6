"""Brings each signal that ringrun passes on to the rank's program, exactly once."""

import contextlib
import math
import os
import re
import signal
import socket
import time

from ringreduce.core.bootstrap.tcp.handshake import Address, dial
from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.leftovers import Leftovers

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CAUGHT = (*STOPPING, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_TO_CONNECT = 5
# A service manager signals all of a job's processes, and then ringrun's copy is one too many.
_SECONDS_FOR_A_COPY = 2
_ARRIVAL = re.compile(rb"(?m)^(?:%b (\d+)|%b)$" % (protocol.ARRIVING, protocol.JOINED))


def open_line(rank: int) -> socket.socket | None:
    """Return None if ringrun cannot be reached. It then has mpiexec deliver signals."""
    with contextlib.suppress(OSError, ValueError):
        host, port = os.environ[protocol.LAUNCHER_VARIABLE].split()
        key = os.fsencode(os.environ[protocol.SECRET_VARIABLE])
        return dial(Address(host, int(port)), key, rank, protocol.LINE, _SECONDS_TO_CONNECT)
    return None


class Signals:
    """The *program* is the process that has called init(). It may be a wrapper script's child, and
    may have data loaders, which a signal would kill while it still needs them."""

    def __init__(self) -> None:
        self.child = 0  # This is the process id of the keeper's child, while it runs.
        self.leads_group = os.getpgrp() == os.getpid()
        self.is_in_grace = False
        self._program = 0
        self._is_arriving = self._is_paused = False
        self._leftovers = Leftovers()
        self._owed_to_group = 0
        self._received: dict[int, float] = {}

    def read_report(self, data: bytes) -> None:
        for pid in _ARRIVAL.findall(data):
            self._program, self._is_arriving = int(pid or self._program), bool(pid)

    def received(self, number: int) -> None:
        """The keeper itself has got this signal, and so has the rest of its group."""
        self._received[number] = time.monotonic()
        if self._is_paused:
            _send(self._living_program(), signal.SIGKILL)
        if not self.leads_group:
            _send(self.child, number)

    def obey(self, word: bytes, number: int) -> None:
        if word == protocol.CLEAR_UP and self._is_arriving:  # It must make no more files.
            self._is_paused = True
            _send(self._living_program(), signal.SIGSTOP)
        self._leftovers.note_those_of(self._living_program())
        if word == protocol.CLEAR_UP:
            self._leftovers.remove()
        elif word == protocol.STOP:
            os.kill(0 if self.leads_group else os.getpid(), number)
        elif number == signal.SIGKILL:
            _send(self._living_program(), number)
            _send(self.child, number)
        elif time.monotonic() - self._received.get(number, -math.inf) > _SECONDS_FOR_A_COPY:
            self.is_in_grace |= number in STOPPING
            self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        program = self._living_program()
        # A program ignores SIGINT inside os.system(), whose command is meant to get it.
        ignored = int(_status_of(program).get(b"SigIgn", b"0"), 16) >> (number - 1) & 1
        if number in CAUGHT and program and not (ignored and number == signal.SIGINT):
            _send(program, number)
            self._owed_to_group = number if number in STOPPING else self._owed_to_group
            return
        self.send_to_group(number)
        # Linux drops SIGTSTP for a group that has a session to itself, as under MPICH.
        if number in (signal.SIGTSTP, signal.SIGCONT):
            _send(program or self.child, signal.SIGSTOP if number == signal.SIGTSTP else number)

    def follow_up(self) -> None:
        """A wrapper script must not go on to its next command."""
        if self._owed_to_group and not self._living_program():
            self.send_to_group(self._owed_to_group)
            self._owed_to_group = 0

    def send_to_group(self, number: int) -> None:
        """The keeper is left out."""
        if not self.leads_group:
            _send(self.child, number)
            return
        handler = signal.signal(number, signal.SIG_IGN)
        os.kill(0, number)
        signal.signal(number, handler)

    def is_frozen(self) -> bool:
        status = _status_of(self._living_program() or self.child)
        return status.get(b"State", b"").startswith(b"T")

    def _living_program(self) -> int:
        """The id of a program in a container of its own means nothing here."""
        with contextlib.suppress(OSError):
            if self._program and os.getsid(self._program) == os.getsid(0):
                return self._program
        ancestor = self._program
        while ancestor and ancestor != os.getpid():  # It may have started a session of its own.
            ancestor = int(_status_of(ancestor).get(b"PPid", b"0"))
        return self._program if ancestor else 0


def _status_of(pid: int) -> dict[bytes, bytes]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        return dict(re.findall(rb"(\w+):\t(.*)", file.read()))
    return {}


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        if pid:
            os.kill(pid, number)
