"""Works out where a job's ranks go, and how those hosts are reached."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ringreduce.launch.cluster import slurm
from ringreduce.launch.cluster.network import (
    Network,
    NoNetwork,
    as_subnet,
    choose_network,
    variables_for,
)
from ringreduce.launch.cluster.probe import Machine, this_machine
from ringreduce.launch.cluster.remote import Remote, Srun, Ssh, Unreachable, address_of, names_of
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.hosts import Host, default_hosts, merged, place, some
from ringreduce.launch.request.options import LaunchOptions


@dataclass(frozen=True)
class Cluster:
    hosts: list[Host]  # A host's slots are the number of ranks that it runs.
    remote: Remote | None = None
    # These two are filled in by `surveyed`.
    machines: list[Machine] = field(default_factory=list)
    network: Network | None = None

    @property
    def ranks(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def ssh(self) -> Ssh | None:
        return self.remote if isinstance(self.remote, Ssh) else None

    @property
    def by_slurm(self) -> bool:
        return isinstance(self.remote, Srun)

    @property
    def remote_names(self) -> list[str]:
        return [host.name for host in self.hosts if host.name != os.uname().nodename]

    @property
    def launchers_address(self) -> str:
        """Return the address of this host at which the job's processes can reach ringrun."""
        if self.network and self.network.launchers_address:
            return self.network.launchers_address
        own = address_of(os.uname().nodename)
        return own if self.remote and this_machine().interface_with(own) else "127.0.0.1"

    @property
    def leaves_first_component(self) -> bool:
        """mpiexec reaches only the first part of a heterogeneous Slurm job."""
        remote = self.remote
        return isinstance(remote, Srun) and any(remote.part_of[host.name] for host in self.hosts)

    def surveyed(self, options: LaunchOptions, needs: dict[str, Any], seconds: float) -> "Cluster":
        if not self.remote:
            return self
        try:
            return self.connected(self.remote.survey(self.remote_names, needs, seconds), options)
        except (Unreachable, NoNetwork):
            # A site may forbid our srun steps, and its MPI is usually set up for its network.
            if self.by_slurm and not options.interfaces:
                return self
            raise

    def connected(self, others: list[Machine], options: LaunchOptions) -> "Cluster":
        """Choose the network, given what the other hosts have said of themselves."""
        here = this_machine()
        if self.by_slurm:  # Without ssh, the addresses of the hosts' names give the route.
            own = address_of(here.name)
            others = [each._replace(ssh_route=(own, address_of(each.name))) for each in others]
        found = {machine.name: machine for machine in [here, *others]}
        # Two names can lead to one machine.
        first: dict[object, Machine] = {}
        for name, machine in found.items():
            found[name] = first.setdefault((machine.hostname, *machine.interfaces), machine)
        hosts = merged(Host(found[host.name].name, host.slots) for host in self.hosts)
        machines = [found[host.name] for host in hosts]
        if machines == [here]:
            return Cluster(hosts)
        network = choose_network(here, machines, options.interfaces)
        # Slurm knows its nodes only by its own names.
        hosts = self.hosts if self.by_slurm else hosts
        return replace(self, hosts=hosts, machines=machines, network=network)

    def likely_cause(self, unheard: Collection[str | None]) -> str:
        """Look for a network fault behind a failed job. `unheard` has the hostnames of the ranks
        that did not end, and None if a rank never started."""
        if not self.ssh:
            return ""
        doubtful = (m.name for m in self.machines if m.hostname in unheard or None in unheard)
        names = [name for name in doubtful if name != os.uname().nodename]
        if lost := self.ssh.unreachable(names):
            return f"host {some(lost)} can no longer be reached, which is the likely cause."
        address = self.network.launchers_address if self.network and None in unheard else None
        if address and (barred := self.ssh.unable_to_call(names, address)):
            return (
                f"host {some(barred)} cannot connect to this one, at {address}. Let all TCP ports "
                "through the firewall between them, or choose another --network-interface."
            )
        return ""

    def variables_by_address(self) -> dict[str, dict[str, str]]:
        """Return the variables that make each host's ranks use the chosen network."""
        chosen = zip(self.machines, self.network.interfaces if self.network else [], strict=True)
        return {
            str(interfaces[0].address.ip): variables_for(interfaces, machine.has_rdma)
            for machine, interfaces in chosen
        }


def choose_cluster(options: LaunchOptions, environ: Mapping[str, str]) -> Cluster:
    """Place the ranks on hosts, without contacting any other host."""
    return cluster_of(place(options.ranks, offered_hosts(options, environ)), options, environ)


def offered_hosts(options: LaunchOptions, environ: Mapping[str, str]) -> Sequence[Host]:
    slurm.refuse_parallel_step(environ)
    for interface in options.interfaces:
        as_subnet(interface)
    offered = options.hosts or slurm.with_room_for(
        options.ranks, slurm.allocated_hosts(environ) or default_hosts(environ)
    )
    if offered:
        return offered
    if options.ranks is None:
        raise ValueError(
            "say how many ranks to start, as in -np 2, or give hosts with -H. Options go "
            "before the command."
        )
    return [Host(os.uname().nodename, options.ranks)]


def cluster_of(hosts: list[Host], options: LaunchOptions, environ: Mapping[str, str]) -> Cluster:
    """Work out how these hosts are reached."""
    own_name, names, allocated = os.uname().nodename, [host.name for host in hosts], []
    if names == [own_name]:
        return Cluster(hosts)
    if not (options.hosts and (options.ssh_port or options.ssh_identity_file)):
        with suppress(LaunchError):
            allocated = slurm.allocated_hosts(environ)
    local = names_of(this_machine(), names)
    if len(local) < len(names) and set(names) <= {host.name for host in allocated}:
        return Cluster(hosts, Srun(environ))
    cluster = Cluster(merged(Host(own_name, h.slots) if h.name in local else h for h in hosts))
    if not cluster.remote_names:
        return cluster
    return replace(cluster, remote=Ssh(options, environ, cluster.remote_names))
