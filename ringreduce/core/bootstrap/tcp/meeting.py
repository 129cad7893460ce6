"""The one meeting at which all ranks learn each other's addresses, and the job's key.

Its host is ringrun, or else a thread of rank 0. A meeting may be open to anyone who finds it, so
its messages are short JSON texts, and never pickles.
"""

import json
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from ringreduce.core.bootstrap.tcp.handshake import Address
from ringreduce.core.bootstrap.tcp.switchboard import Switchboard
from ringreduce.core.errors import RankLostError, RingReduceError, StallError
from ringreduce.core.notices import logger
from ringreduce.core.process.ending import start_limits
from ringreduce.core.settings import Settings

MEETING = "meeting"
_LONGEST_ENTRY = 1024
_MISSING_NAMED = 8


class Attendee(NamedTuple):
    size: int  # It expects this many ranks.
    hostname: str
    machine: str  # Ranks with the same value can share memory.
    host: str
    port: int

    @property
    def address(self) -> Address:
        return Address(self.host, self.port)


class Patience:
    """Keeps the deadline of a rank that waits for the meeting."""

    def __init__(self, rank: int, settings: Settings) -> None:
        self.who = f"rank {rank} on {socket.gethostname()}"
        self._warning, self._timeout = start_limits(settings)
        self._start = time.monotonic()

    def check(self, cause: str, warns: bool = True) -> None:
        waited = time.monotonic() - self._start
        if 0 < self._timeout <= waited:
            raise StallError(
                f"{self.who} gave up after waiting {self._timeout:g} s in init(): {cause} "
                "RINGREDUCE_TIMEOUT sets this deadline."
            )
        if warns and 0 < self._warning <= waited:
            logger.warning("%s has waited %.0f s in init(): %s", self.who, waited, cause)
            self._warning = 0


def host_meeting(board: Switchboard, size: int, when_full: Callable[[], None]) -> None:
    """Return once all ranks have been introduced, or the switchboard is closed."""
    guests: dict[int, tuple[Connection, str]] = {}
    with ExitStack() as lines:
        while missing := set(range(size)) - guests.keys():
            calls = board.answer(MEETING, missing, 1)
            for rank, call in calls.items():
                line = lines.enter_context(Connection(call.detach()))
                with suppress(OSError, EOFError, ValueError):
                    if line.poll(10):
                        guests[rank] = line, line.recv_bytes(_LONGEST_ENTRY).decode()
            if board.is_closed:
                return
            if not calls:
                news = {"missing": sorted(missing)[:_MISSING_NAMED], "first": min(guests or [0])}
                guests = {rank: guest for rank, guest in guests.items() if _tell(guest[0], news)}
        when_full()
        entries = [guests[rank][1] for rank in range(size)]
        table = {"salt": secrets.token_hex(), "entries": entries}
        for line, _ in guests.values():
            _tell(line, table)


def _tell(line: Connection, news: object) -> bool:
    with suppress(OSError):
        line.send_bytes(json.dumps(news).encode())
        return True
    return False


def attend(
    call: socket.socket, rank: int, own: Attendee, patience: Patience
) -> tuple[list[Attendee], str]:
    """Return all ranks' entries, and a random text that only they know."""
    cause, warns = "the meeting's host does not answer.", True
    try:
        with Connection(call.detach()) as line:
            line.send_bytes(json.dumps(own).encode())
            while True:
                news = json.loads(line.recv_bytes(1 << 26)) if line.poll(1) else {}
                if "entries" in news:
                    break
                if news:
                    missing = ", ".join(map(str, news["missing"]))
                    cause = f"rank {missing} has not called it. Check that each is running."
                    warns = news["first"] == rank
                patience.check(cause, warns)
    except (OSError, EOFError):
        raise RankLostError(
            f"{patience.who} cannot complete init(): rank 0 or the launcher has ended the meeting "
            f"without it. Look for an error there, and check that all expect {own.size} ranks."
        ) from None
    everyone = [Attendee(*json.loads(entry)) for entry in news["entries"]]
    for other, each in enumerate(everyone):
        if each.size != own.size:
            raise RingReduceError(
                f"{patience.who} expects {own.size} ranks, but rank {other} on {each.hostname} "
                f"expects {each.size}. Give all the same WORLD_SIZE."
            )
    return everyone, news["salt"]
