"""Checks each host that is listed, without holding up the job, and keeps a network for them all."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from ringreduce.launch.cluster.cluster import Cluster, cluster_of
from ringreduce.launch.cluster.probe import Machine
from ringreduce.launch.cluster.remote import Remote
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import Preparation
from ringreduce.launch.request.hosts import Host, merged

_SECONDS_BETWEEN_TRIES = 5  # A new machine is often listed before its ssh server runs.


class _Site(NamedTuple):
    """Both are None for this host."""

    remote: Remote | None
    machine: Machine | None


class Sites:
    def __init__(self, prepared: Preparation, say: Callable[[str], None]) -> None:
        self._prepared, self._say = prepared, say
        self._usable: dict[str, _Site] = {}
        self._checks: dict[str, Future[_Site]] = {}
        self._retry_at: dict[str, float] = {}
        self._names: dict[str, str] = {}  # Two names for one machine both lead to the first.
        self._cluster = Cluster([])
        self._addresses: dict[str, str] = {}
        self.problems: dict[str, str] = {}

    @property
    def is_checking(self) -> bool:
        """Is a host being checked for the first time?"""
        return bool(self._checks.keys() - self.problems.keys())

    def usable(self, listed: Sequence[Host], now: float) -> list[Host]:
        """Call this often. It returns those of the hosts on which workers can be started."""
        names = {host.name for host in listed}
        for known in (self._usable, self._checks, self._retry_at, self.problems):
            for name in known.keys() - names:
                del known[name]
        for name in names - self._usable.keys() - self._checks.keys():
            if now >= self._retry_at.get(name, -math.inf):
                self._checks[name] = self._begin_check(name)
        for name in [host.name for host in listed if host.name in self._checks]:
            if self._checks[name].done():
                self._end_check(name, now)
        return merged(Host(self._names[n], slots) for n, slots in listed if n in self._usable)

    def cluster_with(self, host: str) -> Cluster:
        """Return the hosts' network, with the way to reach this one."""
        site = next(site for name, site in self._usable.items() if self._names[name] == host)
        return replace(self._cluster, remote=site.remote)

    @property
    def launchers_address(self) -> str:
        return self._cluster.launchers_address

    def address_of(self, host: str) -> str:
        """Return where the others reach this host's workers."""
        return self._addresses.get(host, "127.0.0.1")

    def _begin_check(self, name: str) -> Future[_Site]:
        prepared, outcome = self._prepared, Future[_Site]()

        def check() -> None:
            try:
                remote = cluster_of([Host(name, 1)], prepared.options, prepared.env).remote
                found = remote and remote.survey([name], prepared.needs(), prepared.start_timeout)
                outcome.set_result(_Site(remote, found[0] if found else None))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=check, name="ringreduce check", daemon=True).start()
        return outcome

    def _end_check(self, name: str, now: float) -> None:
        try:
            self._connect(name, self._checks.pop(name).result())
            self.problems.pop(name, None)
        except LaunchError as error:
            if name not in self.problems:
                self._say(f"{error} The job goes on without {name}, and will try it again.")
            self.problems[name], self._retry_at[name] = str(error), now + _SECONDS_BETWEEN_TRIES

    def _connect(self, name: str, site: _Site) -> None:
        own, usable = os.uname().nodename, self._usable | {name: site}
        others = [each.machine for each in usable.values() if each.machine]
        remote = next((each.remote for each in usable.values() if each.remote), None)
        hosts = merged(Host(each if usable[each].machine else own, 1) for each in usable)
        cluster = Cluster(hosts, remote).connected(others, self._prepared.options)
        self._usable, self._cluster = usable, cluster
        self._names[name] = own
        if cluster.network:
            chosen = zip(cluster.machines, cluster.network.interfaces, strict=True)
            self._addresses[own] = cluster.launchers_address
            for machine, interfaces in chosen:
                self._addresses[machine.name] = str(interfaces[0].address.ip)
                if site.machine and machine[1:3] == site.machine[1:3]:
                    self._names[name] = machine.name
