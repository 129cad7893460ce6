"""The hosts of the Slurm allocation that this process is in."""

import re
import subprocess
from collections.abc import Mapping

from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.hosts import Host, parse_hosts


def allocated_hosts(environ: Mapping[str, str]) -> list[Host]:
    """Return the nodes with a slot for each task, or nothing outside an allocation."""
    nodes = environ.get("SLURM_JOB_NODELIST", "")
    if not nodes or "SLURM_JOB_ID" not in environ:
        return []
    names = _expanded(nodes, environ)
    # The counts look like 2(x3),1. A step sets the same variable, and may cover fewer nodes.
    spans = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_TASKS_PER_NODE", ""))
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
    if environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise LaunchError(
            f"srun has started {environ['SLURM_STEP_NUM_TASKS']} copies of this launcher, and each "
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
