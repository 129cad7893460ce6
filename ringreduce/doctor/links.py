"""A timed, checked transfer between each pair of hosts."""

import errno
import os
import socket
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ringreduce.core.process.environment import ADDRESSES_VARIABLE
from ringreduce.core.tensors.arrays import Array
from ringreduce.doctor.findings import Fault, Finding
from ringreduce.doctor.launchers import CHECK_THE_NETWORK
from ringreduce.doctor.messages import Messenger

_A_PORT = 60_999  # It is like the ports that a job gets, and unlikely to be in use.
_WORDS = 2 << 20
_LINKS_SHOWN = 12


class LinkSpeed(NamedTuple):
    gigabits: float
    microseconds: float
    hosts: str

    def __str__(self) -> str:
        speed = f"{self.gigabits:.2f} Gbit/s, {self.microseconds:.0f} us there and back"
        return f"link between {self.hosts}: {speed}"


def pairings(count: int) -> Iterator[dict[int, int]]:
    """Yield rounds in which each host has at most one partner, until every pair has met once."""
    for turn in range(count if count > 1 else 0):
        partners = {own: (turn - own) % count for own in range(count)}
        if pairs := {own: other for own, other in partners.items() if own != other}:
            yield pairs


def hosts_out_of_reach(seconds: float) -> tuple[list[str], list[str]]:
    """Return the hosts with no route, and the silent ones. A host that refuses was reached."""

    def connect(entry: str) -> int:
        with socket.socket() as sock:
            sock.settimeout(seconds)
            return sock.connect_ex((entry.partition("=")[2], _A_PORT))

    entries = os.environ.get(ADDRESSES_VARIABLE, "").split()
    barred, silent = [], []
    with ThreadPoolExecutor(256) as pool:
        for entry, error in zip(entries, pool.map(connect, entries), strict=True):
            if error in (errno.EAGAIN, errno.ETIMEDOUT):
                silent.append(entry.partition("=")[0])
            elif error not in (0, errno.ECONNREFUSED):
                barred.append(entry.partition("=")[0])
    return barred, silent


def check_links(comm: Messenger, leaders: dict[int, str], seconds: float) -> list[Finding]:
    """`leaders` has one rank per host. Rank 0 prints, and the ends of a bad link raise Fault."""
    ranks, links = list(leaders), list[LinkSpeed]()

    def take(results: list[LinkSpeed | None]) -> None:
        for link in filter(None, results):
            links.append(link)
            if len(links) <= _LINKS_SHOWN:
                print(link, flush=True)

    for partners in pairings(len(ranks)):
        peer = {ranks[own]: ranks[other] for own, other in partners.items()}.get(comm.rank)
        link = None
        if peer is not None:
            hosts = " and ".join(leaders[rank] for rank in sorted([comm.rank, peer]))
            link = _check(comm, peer, hosts, seconds)
        comm.consult(link if peer is not None and comm.rank < peer else None, take, 2 * seconds)
    if len(links) > _LINKS_SHOWN:
        print(f"of all {len(links)}, the slowest is the {min(links)}", flush=True)
    usual = statistics.median(link.gigabits for link in links) if links else 0
    fix = "Check their ports' speed with ethtool, and the cables."
    return [
        Finding(f"the link between {link.hosts} is far slower than most", fix, is_fault=False)
        for link in sorted(links)[:_LINKS_SHOWN]
        if link.gigabits < usual / 4
    ]


def _check(comm: Messenger, peer: int, hosts: str, seconds: float) -> LinkSpeed:
    deadline = time.monotonic() + seconds
    sent, expected = (_pattern(rank) for rank in (comm.rank, peer))
    received = np.empty_like(expected)

    def there_and_back(words: int, if_it_hangs: Fault) -> float:
        steps = [(sent[:words], True), (received[:words], False)]
        start = time.perf_counter()
        for array, is_sending in steps if comm.rank < peer else reversed(steps):
            if not comm.transfer(array, peer, is_sending, deadline - time.monotonic()):
                raise if_it_hangs
        return time.perf_counter() - start

    no_link = Fault(f"nothing passes between {hosts}", CHECK_THE_NETWORK)
    stalls = Fault(
        f"short messages pass between {hosts}, but a long one stalls",
        "Give both hosts and the switch the same MTU. If the link is just slow, raise --timeout.",
    )
    short, long = [], []
    for _ in range(2):
        received[:] = 0
        short += [there_and_back(1, no_link) for _ in range(3)]
        long.append(there_and_back(_WORDS, stalls))
        if not np.array_equal(received, expected):
            fix = "Check their network cards, cables and memory."
            raise Fault(f"data is corrupted between {hosts}", fix)
    return LinkSpeed(2 * 8 * sent.nbytes / min(long) / 1e9, min(short) * 1e6, hosts)


def _pattern(rank: int) -> Array:
    return np.random.default_rng(rank).integers(1 << 63, size=_WORDS, dtype=np.uint64)
