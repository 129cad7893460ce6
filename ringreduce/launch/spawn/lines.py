"""ringrun's own ports. Keepers call to get their orders, and ranks without MPI meet there."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Container

from ringreduce.core.bootstrap.tcp.meeting import host_meeting
from ringreduce.core.bootstrap.tcp.switchboard import (
    Switchboard,
    address_of,
    allow_more_descriptors,
    listen_at,
)
from ringreduce.launch.rank import protocol

_SECONDS_TO_ANSWER = 0.5


class Lines:
    def __init__(self, host: str) -> None:
        self._secret = secrets.token_hex()
        self._ports: dict[str, tuple[Switchboard, str]] = {}  # by this host's address
        self._expected, self._lines = set[int](), dict[int, socket.socket]()
        self.variables = self.variables_for(host)

    def variables_for(self, host: str) -> dict[str, str]:
        """Listen at this address too, and return what tells a process to call there."""
        if host not in self._ports:
            listener = listen_at(host)
            where = " ".join(map(str, address_of(listener)))
            self._ports[host] = Switchboard(listener, os.fsencode(self._secret)), where
        where = self._ports[host][1]
        return {protocol.LAUNCHER_VARIABLE: where, protocol.SECRET_VARIABLE: self._secret}

    def expect(self, keepers: range) -> None:
        allow_more_descriptors(5 * len(keepers))
        self._expected.update(keepers)

    def forget(self, keeper: int) -> None:
        self.reach_all()
        self._expected.discard(keeper)
        if line := self._lines.pop(keeper, None):
            line.close()

    def answer(self, purpose: str, callers: Container[int]) -> dict[int, socket.socket]:
        boards = (board for board, _ in self._ports.values())
        return {n: call for each in boards for n, call in each.answer(purpose, callers, 0).items()}

    def host_meetings(self) -> None:
        ((board, _),), size = self._ports.values(), len(self._expected)

        def run() -> None:
            while not board.is_closed:  # A rank's script may run several programs in turn.
                host_meeting(board, size, lambda: None)

        threading.Thread(target=run, name="ringreduce meetings", daemon=True).start()

    def reach_all(self) -> bool:
        self._lines |= self.answer(protocol.LINE, self._expected)
        return len(self._lines) == len(self._expected)

    def order(self, word: bytes, number: int, only: int | None = None) -> None:
        self.reach_all()
        for keeper, line in self._lines.items():
            if only in (None, keeper):
                with contextlib.suppress(OSError):  # The keeper has ended.
                    line.send(word + bytes([number]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def clear_up(self) -> None:
        """Wait for the keepers, since mpiexec kills all of them as soon as one has ended."""
        self.order(protocol.CLEAR_UP, 0)
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        for line in self._lines.values():
            line.settimeout(max(deadline - time.monotonic(), 0))
            with contextlib.suppress(OSError):
                line.recv(1)

    def close(self) -> None:
        for board, _ in self._ports.values():
            board.close()
        for line in self._lines.values():
            line.close()
