"""Takes the calls to one port, and keeps those that prove themselves until they are answered."""

import resource
import selectors
import socket
import threading
import time
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field

from ringreduce.core.bootstrap.tcp import handshake
from ringreduce.core.bootstrap.tcp.handshake import Address

# Beyond either limit, the oldest caller that has not proved itself is dropped. A rank calls again.
_MOST_UNPROVEN = 256
_SECONDS_TO_PROVE = 10
_BACKLOG = 4096
_SECONDS_AFTER_AN_ERROR = 0.05


@dataclass
class _Unproven:
    challenge: bytes = field(default_factory=handshake.new_challenge)
    response: bytes = b""
    arrived: float = field(default_factory=time.monotonic)


def listen_at(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def address_of(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def allow_more_descriptors(count: int) -> None:
    """The usual limit of 1,024 is too low for a large job, and a process may raise its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


class Switchboard:
    """A thread serves all handshakes at once, so that no caller can hold up another."""

    def __init__(self, listener: socket.socket, key: bytes) -> None:
        self.is_closed = False
        self._listener, self._key = listener, key
        self._unproven: dict[socket.socket, _Unproven] = {}  # The oldest is first.
        self._waiting: dict[bytes, list[tuple[int, socket.socket]]] = {}  # by purpose
        self._changed = threading.Condition()
        self._events = selectors.PollSelector()
        listener.setblocking(False)
        self._events.register(listener, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="ringreduce calls", daemon=True)
        self._thread.start()

    def answer(
        self, purpose: str, ranks: Container[int], seconds: float
    ) -> dict[int, socket.socket]:
        """Return the next call of each of the `ranks` that has made one. Wait that long for any."""
        digest, calls = handshake.digest_of(purpose), dict[int, socket.socket]()

        def take() -> bool:
            for rank, connection in self._waiting.pop(digest, []):
                if rank in ranks and rank not in calls:
                    calls[rank] = connection
                else:
                    self._waiting.setdefault(digest, []).append((rank, connection))
            return bool(calls) or self.is_closed

        with self._changed:
            self._changed.wait_for(take, seconds)
        return calls

    def close(self) -> None:
        """The port is free once this returns."""
        with self._changed:
            if self.is_closed:
                return
            self.is_closed = True
            self._changed.notify_all()
        self._listener.shutdown(socket.SHUT_RDWR)  # This wakes the thread.
        self._thread.join()
        waiting = (connection for calls in self._waiting.values() for _, connection in calls)
        for each in (self._listener, *self._unproven, *waiting):
            each.close()
        self._waiting.clear()

    def _run(self) -> None:
        while not self.is_closed:
            ready = {key.fileobj for key, _ in self._events.select(1 if self._unproven else None)}
            for connection in filter(ready.__contains__, list(self._unproven)):
                self._hear(connection)
            if self._listener in ready and not self.is_closed:
                self._accept()
            for connection, caller in list(self._unproven.items()):
                is_late = time.monotonic() - caller.arrived > _SECONDS_TO_PROVE
                if not is_late and len(self._unproven) <= _MOST_UNPROVEN:
                    break
                self._forget(connection).close()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # The caller has gone, or this process has no descriptors left for now.
            time.sleep(_SECONDS_AFTER_AN_ERROR)
            return
        connection.setblocking(False)
        caller = self._unproven[connection] = _Unproven()
        self._events.register(connection, selectors.EVENT_READ)
        with suppress(OSError):  # Reading will show the same error.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.send(caller.challenge)

    def _hear(self, connection: socket.socket) -> None:
        unproven, caller = self._unproven[connection], None
        # The lock makes a call ready to answer by the time that its caller has our reply.
        with self._changed, suppress(OSError):
            piece = connection.recv(handshake.RESPONSE_BYTES - len(unproven.response))
            unproven.response += piece
            if piece and len(unproven.response) < handshake.RESPONSE_BYTES:
                return
            caller, reply = handshake.examine_response(
                self._key, unproven.challenge, unproven.response
            )
            connection.send(reply)
            if caller:
                self._forget(connection).setblocking(True)
                self._waiting.setdefault(caller.purpose, []).append((caller.rank, connection))
                self._changed.notify_all()
                return
        self._forget(connection).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._events.unregister(connection)
        del self._unproven[connection]
        return connection
