"""Chooses the network that a job's hosts talk over.

Left to itself, an MPI tries every interface, and hangs on those that lead nowhere: a Docker bridge
has the same address on every host.
"""

from collections import Counter
from collections.abc import Sequence
from ipaddress import IPv4Network
from itertools import chain
from typing import NamedTuple

from ringreduce.launch.cluster.probe import Interface, Machine
from ringreduce.launch.errors import LaunchError

_HOSTS_SHOWN = 16

Choice = list[list[Interface]]  # It has a list of interfaces for each machine.


class NoNetwork(LaunchError):
    """The message lists what was tried."""


class Network(NamedTuple):
    interfaces: Choice  # These carry the ranks' data.
    # mpiexec, which may be on none of the job's hosts, and its daemons reach each other by these.
    launchers_address: str | None
    control_subnets: list[str]


def choose_network(here: Machine, machines: Sequence[Machine], wanted: Sequence[str]) -> Network:
    routes = _ssh_routes(here, machines)
    chosen = _as_wanted(machines, wanted) if wanted else _by_itself(machines, routes)
    subnets = {each.address.network for interfaces in chosen for each in interfaces}
    own = next((each for each in here.interfaces if each.address.network in subnets), None)
    if not own and routes:
        own = _ssh_source(here, machines)
        subnets = {each.address.network for each in [own, *chain(*routes)] if each}
    if not own:
        return Network(chosen, None, [])
    return Network(chosen, str(own.address.ip), sorted(set(map(_for_open_mpi, subnets))))


def variables_for(interfaces: Sequence[Interface], has_rdma: bool) -> dict[str, str]:
    """Return variables that make each library use these for TCP. None hinders InfiniBand."""
    names = list(dict.fromkeys(each.name for each in interfaces))
    subnets = dict.fromkeys(_for_open_mpi(each.address.network) for each in interfaces)
    variables = {
        "OMPI_MCA_btl_tcp_if_include": ",".join(subnets),
        "FI_TCP_IFACE": names[0],
        "RINGREDUCE_INTERFACE": str(interfaces[0].address.ip),
        "NCCL_SOCKET_IFNAME": "=" + ",".join(names),
    }
    return variables if has_rdma else variables | {"UCX_NET_DEVICES": ",".join(names)}


def _for_open_mpi(subnet: IPv4Network) -> str:
    """Some clouds give each host a /32, on which Open MPI crashes."""
    return str(subnet.supernet() if subnet.prefixlen == subnet.max_prefixlen else subnet)


def as_subnet(text: str) -> IPv4Network | None:
    """Return None if the text is an interface's name."""
    if "/" not in text:
        return None
    try:
        return IPv4Network(text, strict=False)
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 subnet. Write one as 10.0.0.0/24.") from None


def _as_wanted(machines: Sequence[Machine], wanted: Sequence[str]) -> Choice:
    subnets = list(filter(None, map(as_subnet, wanted)))

    def is_wanted(interface: Interface) -> bool:
        return interface.name in wanted or any(interface.address.ip in net for net in subnets)

    chosen = [list(filter(is_wanted, machine.interfaces)) for machine in machines]
    asked = f"--network-interface {','.join(wanted)}"
    if lacking := [machine for machine, own in zip(machines, chosen, strict=True) if not own]:
        raise _no_network(f"{asked} matches nothing on {lacking[0].name}", [*lacking, *machines])
    if twice := _repeated_address(chosen):
        raise _no_network(f"with {asked}, several hosts have the address {twice}", machines)
    return chosen


def _by_itself(machines: Sequence[Machine], routes: Choice | None) -> Choice:
    tried, usable = [], []
    for subnet in dict.fromkeys(each.address.network for each in machines[0].interfaces):
        chosen = [[e for e in m.interfaces if e.address.network == subnet][:1] for m in machines]
        if not all(chosen):
            tried.append(f"{subnet} is missing on {machines[chosen.index([])].name}")
        elif twice := _repeated_address(chosen):
            tried.append(f"in {subnet} several hosts have the address {twice}")
        else:
            usable.append(chosen)
    # ssh has shown that its route works, even through a router.
    if routes and (routes in usable or not usable):
        return routes
    if usable:
        return usable[0]
    tried.append("ssh did not connect the hosts' own IPv4 addresses")
    raise _no_network(f"the hosts share no subnet: {'; '.join(tried)}", machines)


def _ssh_source(here: Machine, machines: Sequence[Machine]) -> Interface | None:
    sources = {here.interface_with(each.ssh_route[0]) for each in machines if each.ssh_route}
    return sources.pop() if len(sources) == 1 else None


def _ssh_routes(here: Machine, machines: Sequence[Machine]) -> Choice | None:
    """Return the interfaces that ssh used, or None if a tunnel or a changed address hides them."""
    source = _ssh_source(here, machines)
    ends = [m.interface_with(m.ssh_route[1]) if m.ssh_route else source for m in machines]
    chosen = [[end] for end in ends if end]
    if not source or len(chosen) < len(machines) or _repeated_address(chosen):
        return None
    return chosen


def _repeated_address(chosen: Choice) -> str | None:
    counts = Counter(each.address.ip for interfaces in chosen for each in interfaces)
    return next((str(address) for address, count in counts.items() if count > 1), None)


def _no_network(cause: str, machines: Sequence[Machine]) -> NoNetwork:
    lines = dict.fromkeys(
        f"  {machine.name} has {', '.join(map(str, machine.interfaces)) or 'no IPv4 address'}"
        for machine in machines
    )
    fix = "Give --network-interface the names, or subnets such as 10.0.0.0/24, that connect them."
    return NoNetwork("\n".join([f"{cause}.", *list(lines)[:_HOSTS_SHOWN], fix]))
