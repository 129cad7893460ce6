"""The hosts of the Slurm allocation that this process is in."""

import re
import subprocess
from collections.abc import Mapping

from ringreduce.core.process.slurm import slurm_place
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.hosts import Host, merged, parse_hosts


def allocated_hosts(environ: Mapping[str, str]) -> list[Host]:
    """Return the nodes with a slot for each task, or nothing outside an allocation."""
    return merged(host for component in components(environ) for host in component)


def components(environ: Mapping[str, str]) -> list[list[Host]]:
    """Return the nodes of each part of a heterogeneous job. Any other job has one part."""
    size = environ.get("SLURM_HET_SIZE", "")
    suffixes = [f"_HET_GROUP_{part}" for part in range(int(size))] if size.isdecimal() else []
    parts = [_hosts_of(environ, suffix) for suffix in suffixes]
    return parts if parts and all(parts) else [_hosts_of(environ, "")]


def _hosts_of(environ: Mapping[str, str], suffix: str) -> list[Host]:
    nodes = environ.get(f"SLURM_JOB_NODELIST{suffix}", "")
    if not nodes or "SLURM_JOB_ID" not in environ:
        return []
    names = _expanded(nodes, environ)
    # The counts look like 2(x3),1. A step sets the same variable, and may cover fewer nodes.
    spans = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get(f"SLURM_TASKS_PER_NODE{suffix}", ""))
    tasks = [int(count) for count, repeats in spans for _ in range(int(repeats or 1))]
    if len(tasks) != len(names):
        tasks = [1] * len(names)
    return parse_hosts(",".join(f"{n}:{count}" for n, count in zip(names, tasks, strict=True)))


def with_room_for(ranks: int | None, hosts: list[Host]) -> list[Host]:
    """Spread ranks evenly if slots are too few, as with one task per node and a rank per GPU."""
    if not hosts or ranks is None or ranks <= sum(host.slots for host in hosts):
        return hosts
    share, extra = divmod(ranks, len(hosts))
    return [Host(host.name, share + (index < extra)) for index, host in enumerate(hosts)]


def refuse_parallel_step(environ: Mapping[str, str]) -> None:
    if (place := slurm_place(environ)) and place[1] > 1:
        raise LaunchError(
            f"srun has started {place[1]} copies of this launcher, and each "
            "would start a whole job. Leave out srun."
        )


def _expanded(nodes: str, environ: Mapping[str, str]) -> list[str]:
    if "[" not in nodes:
        return nodes.split(",")
    try:
        command = ["scontrol", "show", "hostnames", nodes]
        return subprocess.check_output(command, env=environ, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError) as error:
        raise LaunchError(
            f"scontrol could not list the nodes {nodes} of this Slurm job ({error}). Put it on "
            "PATH, or give the hosts with -H."
        ) from None
