"""Reads lists of hosts, and places ranks on them."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, NamedTuple

# Each names a file of hosts that some mpiexec would use by itself.
HOSTFILE_VARIABLES = (
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_prte_default_hostfile",
    "PBS_NODEFILE",
)
_LARGEST_FILE = 1 << 20
_MOST_SLOTS = 65_535
# A name holds nothing that ssh or mpiexec could take for an option, a list or a command.
_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_ENTRY = re.compile(
    r"""(?P<name>[^\s:]+)
    (?: (?: \s*:\s* | \s+slots\s*=\s* | \s+(?=\d) ) (?P<slots>\S*) )?
    (?: \s+max[-_]slots\s*=\s*(?P<most>\d+) )?""",
    re.VERBOSE | re.IGNORECASE,
)


class Host(NamedTuple):
    name: str
    slots: int

    def __str__(self) -> str:
        return f"{self.name}:{self.slots}"


def given_hosts(hosts: str | None, hostfile: str | os.PathLike[str] | None) -> list[Host]:
    if hosts is None:
        return [] if hostfile is None else read_hostfile(hostfile)
    if hostfile is not None:
        raise ValueError("pass either hosts or hostfile, not both")
    if not isinstance(hosts, str):
        raise TypeError(f'hosts must be a string such as "a:2,b:2", not {hosts!r}')
    return parse_hosts(hosts)


def default_hosts(environ: Mapping[str, str]) -> list[Host]:
    """A container may inherit the variable without the file, and a stock file lists no host."""
    for variable in HOSTFILE_VARIABLES:
        try:
            if os.path.isfile(path := environ.get(variable, "")) and (hosts := _hosts_in(path)):
                return hosts
        except ValueError as error:
            raise ValueError(f"{error} ({variable} names that file; -H overrides it)") from None
    return []


def parse_hosts(text: str) -> list[Host]:
    """Parse a list such as `a:2,b:2`."""
    entries = [entry.strip() for entry in text.split(",")]
    hosts = merged(_parse_entry(entry, "the list of hosts") for entry in entries if entry)
    if not hosts:
        raise ValueError("the list of hosts is empty. Write it as a:2,b:2.")
    return hosts


def _hosts_in(path: str | os.PathLike[str]) -> list[Host]:
    return merged(hosts_listed(read_small_file(path, "hostfile"), str(path)))


def hosts_listed(text: str, source: str, slots: int = 1) -> list[Host]:
    """Return the host on each line. One that is given no number has that many `slots`."""
    lines = enumerate((line.partition("#")[0].strip() for line in re.split("\r\n|\r|\n", text)), 1)
    return [_parse_entry(entry, f"{source}, line {n}", slots) for n, entry in lines if entry]


def read_hostfile(path: str | os.PathLike[str]) -> list[Host]:
    hosts = _hosts_in(path)
    if not hosts:
        raise ValueError(f"{path} names no host. Give each a line such as `a slots=2`.")
    return hosts


def read_small_file(path: str | os.PathLike[str], what: str) -> str:
    try:
        with open(path, "rb") as file:
            return small_text(file, path, what)
    except OSError as error:
        raise ValueError(f"cannot read the {what} {path}: {error.strerror}") from None


def small_text(file: IO[bytes], path: object, what: str) -> str:
    if len(data := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than 1 MiB, the limit for a {what}. Check the path.")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell writes it.
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")


def _parse_entry(entry: str, where: str, default_slots: int = 1) -> Host:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(
            f"{where}: cannot read {entry!r}. Write one host as `a`, `a:2` or `a slots=2`."
        )
    name, slots = (
        match["name"],
        (match["most"] or str(default_slots)) if match["slots"] is None else match["slots"],
    )
    if not _NAME.fullmatch(name):
        hint = " Set the user in ~/.ssh/config." if "@" in name else ""
        raise ValueError(f"{where}: {name!r} is not a host name or an IPv4 address.{hint}")
    if not re.fullmatch("[0-9]{1,9}", slots) or not 1 <= int(slots) <= _MOST_SLOTS:
        raise ValueError(
            f"{where}: the slots of {name} must be a whole number from 1 to {_MOST_SLOTS}, not "
            f"{slots!r}"
        )
    return Host(name, int(slots))


def merged(hosts: Iterable[Host]) -> list[Host]:
    """A host that is listed again, as in PBS's node files, gets more slots."""
    slots: Counter[str] = Counter()
    for host in hosts:
        slots[host.name] += host.slots
    return [Host(*pair) for pair in slots.items()]


def place(ranks: int | None, hosts: Sequence[Host]) -> list[Host]:
    """Fill the hosts in order, and return those that are used, with one slot for each rank."""
    slots = sum(host.slots for host in hosts)
    left = slots if ranks is None else ranks
    if left > slots:
        raise ValueError(
            f"{ranks} ranks were asked for, but the hosts have {slots} slots "
            f"({some(hosts)}). Ask for fewer, or add slots."
        )
    placed = []
    for host in hosts:
        if left:
            placed.append(Host(host.name, min(left, host.slots)))
            left -= placed[-1].slots
    return placed


def some(things: Sequence[object], limit: int = 8) -> str:
    """List the first few things for a message, so that it stays short on a large cluster."""
    more = f" and {len(things) - limit} more" if len(things) > limit else ""
    return ", ".join(map(str, things[:limit])) + more
