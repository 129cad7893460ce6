"""ringrun's own port. Keepers call it to get their orders, and ranks without MPI meet there."""

import contextlib
import os
import secrets
import socket
import threading
import time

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
    def __init__(self, host: str, ranks: int) -> None:
        self._ranks, self._lines = ranks, dict[int, socket.socket]()
        allow_more_descriptors(3 * ranks)
        listener, secret = listen_at(host), secrets.token_hex()
        self._board = Switchboard(listener, os.fsencode(secret))
        self.variables = {
            protocol.LAUNCHER_VARIABLE: " ".join(map(str, address_of(listener))),
            protocol.SECRET_VARIABLE: secret,
        }

    def host_meetings(self) -> None:
        def run() -> None:
            while not self._board.is_closed:  # A rank's script may run several programs in turn.
                host_meeting(self._board, self._ranks, lambda: None)

        threading.Thread(target=run, name="ringreduce meetings", daemon=True).start()

    def reach_all(self) -> bool:
        self._lines |= self._board.answer(protocol.LINE, range(self._ranks), 0)
        return len(self._lines) == self._ranks

    def order(self, word: bytes, number: int) -> None:
        self.reach_all()
        for line in self._lines.values():
            with contextlib.suppress(OSError):  # Its keeper has ended.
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
        self._board.close()
        for line in self._lines.values():
            line.close()
