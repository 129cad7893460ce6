"""Finds out, once for each job, where its ranks are and what they have."""

import os
import socket
from contextlib import closing, suppress
from typing import NamedTuple

from ringreduce._version import __version__
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.errors import RingReduceError
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings


class Survey(NamedTuple):
    roster: Roster
    crowded: bool  # This host has more ranks than cores.
    use_shared_memory: bool


def take_survey(rendezvous: Rendezvous, settings: Settings) -> Survey:
    """Every rank must call this. It raises if their versions of ringreduce differ."""
    hostnames = _hostnames_if_versions_agree(rendezvous)
    leader = rendezvous.first_on_host()
    leaders, willing = zip(*rendezvous.share((leader, settings.shared_memory)), strict=True)

    neighbours = [rank for rank, each in enumerate(leaders) if each == leader]
    with closing(rendezvous.subgroup(neighbours)) as host:
        local = host.share((os.sched_getaffinity(0), os.getpid(), _pid_namespace()))
    cores, pids, namespaces = zip(*local, strict=True)
    are_visible = len(set(namespaces)) == 1 and namespaces[0] is not None
    known_pids = dict(zip(neighbours, pids, strict=True)) if are_visible else {}

    everyone = range(rendezvous.size)
    roster = Roster(rendezvous.rank, everyone, hostnames, leaders, known_pids, rendezvous.slot)
    return Survey(roster, len(neighbours) > len(set().union(*cores)), all(willing))


def _hostnames_if_versions_agree(rendezvous: Rendezvous) -> tuple[str, ...]:
    """Keep this first and unchanged, since two versions may differ in every later exchange."""
    versions, hostnames = zip(*rendezvous.share((__version__, socket.gethostname())), strict=True)
    if len(set(versions)) > 1:
        roster = Roster(rendezvous.rank, range(rendezvous.size), hostnames, hostnames, {})
        found = "; ".join(
            f"{version} for {roster.name(r for r, v in enumerate(versions) if v == version)}"
            for version in sorted(set(versions))
        )
        raise RingReduceError(f"Install the same version of ringreduce everywhere. Found {found}.")
    return hostnames


def _pid_namespace() -> str | None:
    """Return None if /proc belongs to another namespace, where processes have other ids."""
    with suppress(OSError):
        if os.readlink("/proc/self") == str(os.getpid()):
            return os.readlink("/proc/self/ns/pid")
    return None
