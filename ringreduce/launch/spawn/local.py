"""Starts ranks on this host, with nothing between us and their keepers."""

import subprocess
from collections.abc import Mapping

from ringreduce.launch.own_module import bare_command
from ringreduce.launch.spawn.spawner import Spawner


class LocalSpawner(Spawner):
    NAME = "a rank's keeper"

    def __init__(self, ranks: int, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        self._ranks = ranks

    def command_for(self, rank: int) -> list[str]:
        return [*bare_command("keeper"), *map(str, [rank, self._ranks, rank, self._ranks])]

    def start(self, rank: int) -> None:
        self._run(self.command_for(rank), subprocess.DEVNULL if rank else None)
