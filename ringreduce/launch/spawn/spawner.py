"""The interface between the supervisor and each way of starting ranks."""

import abc
import contextlib
import os
import select
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.own_module import bare_command
from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.protocol import Record, split_record
from ringreduce.launch.spawn.feeder import Feeder
from ringreduce.launch.spawn.lines import Lines

Process: TypeAlias = "subprocess.Popen[bytes]"


class Spawner(contextlib.ExitStack, abc.ABC):
    """Starts each rank under a keeper, which sends records of the rank's output and of its end.

    A subclass says which processes to run, such as one mpiexec. Their output carries the records.
    """

    name: str  # Messages use this name for those processes.

    def __init__(self, cluster: Cluster, environ: Mapping[str, str]) -> None:
        super().__init__()
        self.feeds_input = False  # If this is set, rank 0 reads from `feed`, and not our stdin.
        self._cluster, self._environ = cluster, environ
        self._inlet = -1
        self._processes: dict[Process, contextlib.ExitStack] = {}  # with what to close after each
        self._unread: dict[int, bytes] = {}  # This is each descriptor's unfinished line.

    def command_for(self, rank: int) -> list[str]:
        """Return the command that starts this rank, perhaps along with others, if one does."""
        return []

    def launchers_address(self) -> str:
        return self._cluster.launchers_address

    @abc.abstractmethod
    def start(self, rank: int) -> None:
        """Start one rank. That may be put off until all have been asked for."""

    @abc.abstractmethod
    def _terminate(self) -> None:
        """Have all keepers and their ranks end, by SIGTERM."""

    def all_ranks_ended(self) -> None:
        """The supervisor calls this once it has the last record of every rank."""

    def is_noise(self, message: bytes) -> bool:
        """Does this line, which is not a record, mean nothing to the user?"""
        return False

    def __enter__(self) -> "Spawner":
        self._lines = self.enter_context(contextlib.closing(Lines(self.launchers_address())))
        self._lines.expect(range(self._cluster.ranks))
        return self

    def _run(self, command: Sequence[str], has_rank_0: bool, first_input: bytes = b"") -> Process:
        is_fed, stdin = has_rank_0 and self.feeds_input, None
        owned = self.enter_context(contextlib.ExitStack())
        with contextlib.ExitStack() as ends:
            if is_fed or first_input or os.isatty(0):
                feeder = Feeder(first_input, relays_stdin=has_rank_0 and not is_fed)
                owned.callback(feeder.close)
                ends.callback(os.close, stdin := feeder.outlet)
                (owned if is_fed else ends).callback(os.close, feeder.inlet)
                self._inlet = feeder.inlet if is_fed else self._inlet
            process = subprocess.Popen(
                [*bare_command("tie"), str(os.getpid()), *command],
                # MPICH 5.0's -genvlist cannot find the last variable.
                env={**self._environ, **self._lines.variables, "_RINGREDUCE_LAST": ""},
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,  # Ctrl-C would make mpiexec or ssh end the ranks at once.
            )
        self._processes[owned.enter_context(process)] = owned
        self._unread |= dict.fromkeys(pipes_of(process), b"")
        return process

    def listen(
        self, seconds: float, alarms: Iterable[int] = ()
    ) -> list[tuple[bytes, Record | None]] | None:
        """Return each new line's own text and its record, or None if nothing comes in time.

        The wait also ends when there is something to read on one of the `alarms`.
        """
        if self._processes and not self._unread and not self.has_ended():
            self.wait(seconds)
            return None
        events = select.poll()
        for descriptor in (*self._unread, *alarms):
            events.register(descriptor, select.POLLIN)
        if not (ready := [each for each, _ in events.poll(seconds * 1000) if each in self._unread]):
            return None
        heard = []
        for descriptor in ready:
            data = os.read(descriptor, 1 << 16)
            *lines, self._unread[descriptor] = (self._unread[descriptor] + data).split(b"\n")
            if not data and (rest := self._unread.pop(descriptor)):
                lines.append(rest)
            heard += [split_record(line + b"\n") for line in lines]
        return heard

    def wait(self, seconds: float) -> None:
        """Wait about that long for the processes to end, and throw their output away."""
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired, ValueError):
                process.communicate(timeout=seconds) if self._unread else process.wait(seconds)

    def has_ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes)

    def failure(self) -> int:
        """Return the status of a process that has failed, even while others run, or else 0."""
        return next(filter(None, (process.poll() for process in self._processes)), 0)

    def feed(self, data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            if data:
                os.write(self._inlet, data)

    def pass_on(self, number: int) -> bool:
        """Send a signal to each rank's program, or return False if not all can be reached."""
        if can_reach := self._lines.reach_all():
            self._lines.order(protocol.PASS_ON, number)
        return can_reach

    def send_signal(self, number: int) -> None:
        for process in self._processes:
            process.send_signal(number)

    def stop(self) -> None:
        self._lines.clear_up()
        self._terminate()

    def kill(self) -> None:
        """Kill our processes. That ends their helpers on other hosts, and so the keepers there."""
        for process in self._processes:
            kill_with_children(process)


def pipes_of(process: Process) -> list[int]:
    return [pipe.fileno() for pipe in (process.stdout, process.stderr) if pipe and not pipe.closed]


def kill_with_children(process: Process) -> None:
    import psutil

    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
