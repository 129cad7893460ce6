"""Which of this host's addresses a rank listens on."""

import ipaddress
import os
import socket
from contextlib import suppress
from pathlib import Path

from ringreduce.core.errors import RingReduceError
from ringreduce.core.process.invitation import Invitation

_LOOPBACK = "127.0.0.1"
_FAR_AWAY = "203.0.113.1"  # It is reserved for examples, so the default route leads there.


def meeting_host(invited: Invitation) -> str:
    """Return the address behind the name that the launcher gave. It may raise OSError."""
    if invited.is_on_one_host and not invited.by_ringrun:
        return _LOOPBACK
    found = socket.getaddrinfo(invited.host, None, type=socket.SOCK_STREAM)
    address = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    # Debian gives a host's own name a loopback address, which other hosts cannot reach.
    if _is_loopback(address) and address != invited.host and "localhost" not in invited.host:
        with suppress(OSError):
            return source_for(_FAR_AWAY)
    return address


def own_address(invited: Invitation, interface: str, towards_meeting: str) -> str:
    if invited.is_on_one_host:
        return _LOOPBACK
    return _address_on(interface) if interface else towards_meeting


def address_for_others(is_on_one_host: bool, interface: str) -> str:
    """Return the address at which the other ranks can reach a server on rank 0."""
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    if interface and not is_on_one_host:
        return _address_on(interface)
    return source_for(meeting_host(Invitation(0, 0, host, 0, is_on_one_host, False)))


def _address_on(interface: str) -> str:
    import psutil

    own = [
        (name, each.address)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    ]
    for name, address in own:
        if interface in (name, address):
            return address
    raise RingReduceError(
        f"RINGREDUCE_INTERFACE is {interface!r}, but must be one of {socket.gethostname()}'s names "
        f"or addresses: {', '.join(map(' '.join, own))}."
    )


def source_for(address: str) -> str:
    """Connecting a datagram socket sends nothing, and picks the address that it would send from."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return str(probe.getsockname()[0])


def machine() -> str:
    """Containers and hosts can share a name, and torchrun can run several agents on one host."""
    marks = [socket.gethostname(), os.environ.get("GROUP_RANK")]
    with suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks.append(str(os.stat("/dev/shm").st_dev))
    return repr(marks)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
