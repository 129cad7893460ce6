"""Works out where a job's ranks go, and how those hosts are reached."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ringreduce.launch import slurm
from ringreduce.launch.hosts import Host, merged, place
from ringreduce.launch.network import Network, as_subnet, choose_network, variables_for
from ringreduce.launch.options import Options
from ringreduce.launch.probe import Machine, this_machine
from ringreduce.launch.ssh import Ssh, names_of


@dataclass(frozen=True)
class Cluster:
    hosts: list[Host]  # each with its ranks as slots
    ssh: Ssh | None = None
    by_slurm: bool = False
    # Once the hosts have been surveyed:
    machines: list[Machine] = field(default_factory=list)
    network: Network | None = None

    @property
    def ranks(self) -> int:
        return sum(host.slots for host in self.hosts)

    @property
    def is_local(self) -> bool:
        return not self.ssh and not self.by_slurm

    @property
    def remote_names(self) -> list[str]:
        return [host.name for host in self.hosts if host.name != os.uname().nodename]

    def surveyed(self, options: Options, needs: dict[str, Any], seconds: float) -> "Cluster":
        if not self.ssh:
            return self
        here = this_machine()
        found = {m.name: m for m in [here, *self.ssh.survey(self.remote_names, needs, seconds)]}
        # Two names can lead to one machine.
        first: dict[object, Machine] = {}
        for name, machine in found.items():
            found[name] = first.setdefault((machine.hostname, *machine.interfaces), machine)
        hosts = merged(Host(found[host.name].name, host.slots) for host in self.hosts)
        machines = [found[host.name] for host in hosts]
        if machines == [here]:
            return Cluster(hosts)
        network = choose_network(here, machines, options.interfaces)
        return replace(self, hosts=hosts, machines=machines, network=network)

    def variables_by_address(self) -> dict[str, dict[str, str]]:
        """What each host's ranks need in order to use the chosen network."""
        chosen = zip(self.machines, self.network.interfaces if self.network else [], strict=True)
        return {
            str(interfaces[0].address.ip): variables_for(
                list(dict.fromkeys(each.name for each in interfaces)),
                list(dict.fromkeys(str(each.address.network) for each in interfaces)),
                machine.has_rdma,
            )
            for machine, interfaces in chosen
        }

    def variables_everywhere(self, options: Options) -> dict[str, str]:
        """Slurm's nodes are not surveyed, so they get the interfaces as they were given."""
        if not self.by_slurm or not options.interfaces:
            return {}
        names = [each for each in options.interfaces if not as_subnet(each)]
        return variables_for(names, options.interfaces, not options.tcp_only)


def choose_cluster(options: Options, environ: Mapping[str, str]) -> Cluster:
    """Contacts no other host."""
    slurm.refuse_parallel_step(environ)
    own_name = os.uname().nodename
    for interface in options.interfaces:
        as_subnet(interface)
    asks_for_ssh = options.hosts and (options.ssh_port or options.ssh_identity_file)
    allocated = [] if asks_for_ssh else slurm.allocated_hosts(environ)
    offered = options.hosts or slurm.with_room_for(options.ranks, allocated)
    if not offered:
        if options.ranks is None:
            raise ValueError("say how many ranks to start, as in -np 2, or give hosts with -H")
        return Cluster([Host(own_name, options.ranks)])

    hosts = place(options.ranks, offered)
    names = [host.name for host in hosts]
    local = names_of(this_machine(), names)
    if len(local) < len(names) and set(names) <= {host.name for host in allocated}:
        return Cluster(hosts, by_slurm=True)
    cluster = Cluster(merged(Host(own_name, h.slots) if h.name in local else h for h in hosts))
    if not cluster.remote_names:
        return cluster
    return replace(cluster, ssh=Ssh(options, environ, cluster.remote_names[0]))
