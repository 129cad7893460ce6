"""Starts each worker by itself, at any time, and clears up after each."""

import signal
from collections.abc import Iterable, Mapping

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.rank import keepers, protocol
from ringreduce.launch.spawn.direct import DirectSpawner
from ringreduce.launch.spawn.lines import Lines
from ringreduce.launch.spawn.spawner import Process, kill_with_children, pipes_of


class WorkerSpawner(DirectSpawner):
    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(Cluster([]), {}, environ)
        self._by_number: dict[int, Process] = {}

    @property
    def lines(self) -> Lines:
        return self._lines

    def running(self) -> Iterable[int]:
        return self._by_number.keys()

    def add(self, number: int, command: list[str], variables: dict[str, str], more: bytes) -> None:
        """`more` is the worker's input. Without it, worker 0 gets ours."""
        self._lines.expect(range(number, number + 1))
        given = keepers.as_input(variables) + more
        self._by_number[number] = self._run(command, number == 0 and not more, given)

    def end(self, number: int) -> None:
        """Have its keeper kill the worker, and all that the worker has started."""
        self._lines.order(protocol.CLEAR_UP, 0, only=number)
        self._lines.order(protocol.STOP, signal.SIGKILL, only=number)

    def cut_off(self, number: int) -> None:
        """Do this if the keeper cannot be reached."""
        kill_with_children(self._by_number[number])

    def take_ended(self) -> dict[int, int]:
        """Return the status of each process that has ended and been read to its end."""
        ended = {}
        for number, process in list(self._by_number.items()):
            if self._unread.keys().isdisjoint(pipes_of(process)) and process.poll() is not None:
                ended[number] = self._by_number.pop(number).returncode
                self._processes.pop(process).close()
                self._lines.forget(number)
        return ended

    def pass_on(self, number: int) -> bool:
        """A newcomer that cannot be reached yet must not cost the others their grace period."""
        self._lines.order(protocol.PASS_ON, number)
        return True
