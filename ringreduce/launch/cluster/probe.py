"""Describes the host that it runs on. Before a job, ringrun runs it on each one by ssh or srun."""

import ipaddress
import json
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ringreduce._version import __version__

MARK = "ringreduce-probe:"  # This marks our line, since a login script may print too.


class Interface(NamedTuple):
    name: str
    address: ipaddress.IPv4Interface

    def __str__(self) -> str:
        return f"{self.name} {self.address}"


class Machine(NamedTuple):
    name: str  # as the user knows it
    hostname: str
    interfaces: list[Interface]
    has_rdma: bool
    ssh_route: tuple[str, str] | None = None  # the addresses that ssh came from and to

    @classmethod
    def from_description(cls, name: str, description: dict[str, Any]) -> "Machine":
        interfaces = [
            Interface(interface, ipaddress.IPv4Interface(address))
            for interface, address in description["interfaces"]
        ]
        client, _, server, _ = description.get("ssh", "").split() or [""] * 4
        route = (client, server) if client else None
        return cls(name, description["hostname"], interfaces, description["rdma"], route)

    def interface_with(self, address: str) -> Interface | None:
        return next((each for each in self.interfaces if str(each.address.ip) == address), None)


def this_machine() -> Machine:
    return Machine.from_description(socket.gethostname(), _describe_machine())


def _describe_machine() -> dict[str, Any]:
    import psutil

    is_up = {name: state.isup for name, state in psutil.net_if_stats().items()}
    interfaces = [
        (name.partition(":")[0], f"{each.address}/{each.netmask or 32}")
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and is_up.get(name, True)
        if not each.address.startswith("127.")
    ]
    rdma = any(Path("/sys/class/infiniband").glob("*"))
    return {"hostname": socket.gethostname(), "interfaces": interfaces, "rdma": rdma}


def _problem(version: str, paths: list[str], folder: str, program: str, search: str) -> str | None:
    if version != __version__:
        return f"has ringreduce {__version__}, but this host has {version}. Install the same one"
    for path in paths:
        if not os.path.exists(path):
            return f"has no {path}. Install ringreduce and the MPI at the same paths on every host"
    try:
        os.chdir(folder)
    except OSError as error:
        return (
            f"cannot use the folder {folder} ({error.strerror}). Start in one that all hosts have"
        )
    if not shutil.which(program, path=search):
        return f"has no program {program!r}. Install it at the same path on every host"
    return None


if __name__ == "__main__":
    found = {
        "ssh": os.environ.get("SSH_CONNECTION", ""),
        "problem": _problem(**json.load(sys.stdin)),
    }
    print(f"\n{MARK}{json.dumps(_describe_machine() | found)}")
