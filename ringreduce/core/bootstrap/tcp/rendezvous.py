"""The rendezvous over TCP, which also links ranks on different hosts."""

import os
import pickle
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from ringreduce._native import SharedMemory, Sockets, Transport
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.bootstrap.tcp.handshake import dial, digest_of
from ringreduce.core.bootstrap.tcp.meeting import Attendee
from ringreduce.core.bootstrap.tcp.switchboard import Switchboard, allow_more_descriptors
from ringreduce.core.errors import RankLostError
from ringreduce.core.roster import Roster

_SECONDS_TO_CONNECT = 10
_TRIES = 3
_SECONDS_BETWEEN_CHECKS = 0.05
_SECONDS_TO_DRAIN = 5

_all_sockets: weakref.WeakSet[Sockets] = weakref.WeakSet()


@dataclass
class Directory:
    """How this process reaches all the others that it has met."""

    rank: int
    everyone: Sequence[Attendee]
    board: Switchboard
    key: bytes
    slot: int | None = None
    broken: str | None = None  # Any thread may set this to a reason, which ends all waits.

    def check(self) -> None:
        if self.broken:
            own = f"rank {self.rank} on {self.everyone[self.rank].hostname}"
            raise RankLostError(f"{own} cannot go on: {self.broken}")

    def hear(self, peer: int, line: Connection) -> bytes:
        with self.talking_to(peer):
            while not line.poll(_SECONDS_BETWEEN_CHECKS):
                self.check()
            return line.recv_bytes()

    def call(self, peer: int, purpose: str) -> socket.socket:
        address = self.everyone[peer].address
        with self.talking_to(peer):
            for _ in range(_TRIES - 1):
                self.check()
                # A busy switchboard drops callers, and a busy process is slow to take them.
                with suppress(ConnectionResetError, TimeoutError):
                    return dial(address, self.key, self.rank, purpose, _SECONDS_TO_CONNECT)
            return dial(address, self.key, self.rank, purpose, _SECONDS_TO_CONNECT)

    def answer(self, peers: Iterable[int], purpose: str) -> dict[int, socket.socket]:
        missing, calls = set(peers), dict[int, socket.socket]()
        knock_at = time.monotonic() + 1
        while missing:
            self.check()
            calls |= self.board.answer(purpose, missing, _SECONDS_BETWEEN_CHECKS)
            missing -= calls.keys()
            if time.monotonic() >= knock_at:
                for peer in missing:  # A rank that has died would never call.
                    with self.talking_to(peer), suppress(TimeoutError):
                        socket.create_connection(self.everyone[peer].address, 1).close()
                knock_at = time.monotonic() + 1
        return calls

    @contextmanager
    def talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            own, other = self.everyone[self.rank], self.everyone[peer]
            raise RankLostError(
                f"rank {self.rank} on {own.hostname} cannot reach rank {peer} on {other.hostname}, "
                f"at {other.address} ({str(error) or 'the connection was closed'}). Look for its "
                "last output, or let all TCP ports through the firewall between them."
            ) from None


class TcpRendezvous(Rendezvous):
    """Its first rank collects and hands out what they share."""

    NETWORK = "TCP"

    def __init__(self, directory: Directory, members: Sequence[int], name: str) -> None:
        """`members` are ranks of the `directory`. No other rendezvous there has this `name`."""
        self.rank, self.size = members.index(directory.rank), len(members)
        self.slot = directory.slot
        self.directory, self._members, self._name = directory, members, name
        self._lines: dict[int, Connection] = {}
        self._subgroups: Counter[str] = Counter()
        self._links: list[tuple[Sockets, Sequence[int]]] = []  # Each has the ranks that it reaches.
        self._hung_up: set[int] = set()

    def allgather(self, data: bytes) -> list[bytes]:
        first, *others = self._members
        if self.rank == 0:
            gathered = self._collect(others, data)
        else:
            if not self._lines:
                self._lines[first] = Connection(self.directory.call(first, self._name).detach())
            with self.directory.talking_to(first):
                self._lines[first].send_bytes(data)
            gathered = pickle.loads(self.directory.hear(first, self._lines[first]))
        if isinstance(gathered, RankLostError):
            raise gathered
        return gathered

    def _collect(self, others: list[int], own: bytes) -> list[bytes] | RankLostError:
        gathered: list[bytes] | RankLostError
        try:
            for peer in sorted(set(others) - self._lines.keys()):
                self._keep(self.directory.answer([peer], self._name))
            gathered = [own, *(self.directory.hear(peer, self._lines[peer]) for peer in others)]
        except RankLostError as error:  # The others are told who was lost.
            self._keep(self.directory.board.answer(self._name, others, 0))
            gathered = error
        message = pickle.dumps(gathered)
        for line in self._lines.values():
            with suppress(OSError):
                line.send_bytes(message)
        return gathered

    def _keep(self, calls: dict[int, socket.socket]) -> None:
        self._lines |= {peer: Connection(call.detach()) for peer, call in calls.items()}

    def subgroup(self, members: Sequence[int]) -> Rendezvous:
        chosen = [self._members[rank] for rank in members]
        name = digest_of(f"{self._name} {chosen}").hex()
        self._subgroups[name] += 1
        return TcpRendezvous(self.directory, chosen, f"{name} {self._subgroups[name]}")

    def first_on_host(self) -> int:
        machines = [self.directory.everyone[member].machine for member in self._members]
        return machines.index(machines[self.rank])

    def connect(self, roster: Roster, own_host: SharedMemory | None) -> Transport:
        everyone, needs_third = range(self.size), roster.spans_hosts and not own_host
        control, data, pairs = (self._mesh(name, everyone) for name in ("control", "data", "pairs"))
        within_host = self._mesh("host", roster.on_own_host() if needs_third else [self.rank])
        leaders = list(roster.leaders)
        return Transport.over_tcp(control, data, pairs, within_host, self.rank, leaders, own_host)

    def _mesh(self, channel: str, ranks: Sequence[int]) -> Sockets:
        """Connect every pair of these ranks. The later of the two calls."""
        allow_more_descriptors(len(ranks))
        purpose, place = f"{self._name} {channel}", ranks.index(self.rank)
        peers = [self._members[rank] for rank in ranks]
        calls = {peer: self.directory.call(peer, purpose) for peer in peers[:place]}
        calls |= self.directory.answer(peers[place + 1 :], purpose)
        sockets = Sockets([calls[peer].detach() if peer in calls else -1 for peer in peers])
        self._links.append((sockets, ranks))
        _all_sockets.add(sockets)
        return sockets

    def hang_up(self) -> None:
        def tell_all() -> None:
            for peer in set(self._members) - {self.directory.rank}:
                with suppress(RankLostError):
                    self.directory.call(peer, f"{self._name} hang up").close()

        threading.Thread(target=tell_all, daemon=True).start()

    def hung_up(self) -> list[int]:
        calls = self.directory.board.answer(f"{self._name} hang up", self._members, 0)
        for peer, call in calls.items():
            call.close()
            self._hung_up.add(self._members.index(peer))
        return sorted(self._hung_up)

    def disconnected(self) -> list[int]:
        return sorted({ranks[peer] for each, ranks in self._links for peer in each.lost_peers()})

    def check(self) -> None:
        self.directory.check()

    def close(self) -> None:
        # A container's network ends with its last process, and would take our last data with it.
        deadline = time.monotonic() + (0 if self.directory.broken else _SECONDS_TO_DRAIN)
        while any(each.has_unsent() for each, _ in self._links) and time.monotonic() < deadline:
            time.sleep(0.001)
        for line in self._lines.values():
            line.close()
        self._lines, self._links = {}, []


def _close_in_child() -> None:
    """A data loader's copies of the sockets would hide its rank's death from the others."""
    for sockets in _all_sockets:
        sockets.close()


os.register_at_fork(after_in_child=_close_in_child)
