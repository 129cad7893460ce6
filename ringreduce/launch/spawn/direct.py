"""Starts ranks with no MPI: one process for each host, here or by ssh or srun, runs its keepers."""

import signal
from collections.abc import Mapping
from itertools import accumulate

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.own_module import bare_command
from ringreduce.launch.rank import keepers, protocol
from ringreduce.launch.spawn.spawner import Spawner


def keepers_command(cluster: Cluster, host: str, numbers: list[int]) -> list[str]:
    """rank/keepers.py says what the numbers are."""
    command = [*bare_command("keepers"), *map(str, numbers)]
    if cluster.remote and host in cluster.remote_names:
        return cluster.remote.python_on(host, command[1:])
    return command


class DirectSpawner(Spawner):
    def __init__(
        self, cluster: Cluster, briefing: dict[str, str], environ: Mapping[str, str]
    ) -> None:
        super().__init__(cluster, environ)
        self.name = "srun" if cluster.by_slurm else "ssh" if cluster.ssh else "the keepers' parent"
        self._briefing = briefing
        self._commands: dict[range, list[str]] = {}
        ends = accumulate(host.slots for host in cluster.hosts)
        for (name, count), end in zip(cluster.hosts, ends, strict=True):
            first = end - count
            numbers = [first, count, first, cluster.ranks, 0, count]
            self._commands[range(first, end)] = keepers_command(cluster, name, numbers)

    def command_for(self, rank: int) -> list[str]:
        return next(command for ranks, command in self._commands.items() if rank in ranks)

    def start(self, rank: int) -> None:
        if rank == 0:
            self._lines.host_meetings()
        for ranks, command in self._commands.items():
            if rank == ranks[-1]:
                self._run(
                    command, 0 in ranks, keepers.as_input(self._briefing | self._lines.variables)
                )

    def _terminate(self) -> None:
        self._lines.order(protocol.STOP, signal.SIGTERM)
        if not self._lines.reach_all():
            self.kill()
