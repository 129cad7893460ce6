"""The interface between the supervisor and each way of starting ranks."""

import abc
import contextlib
import os
import select
import subprocess
from collections.abc import Mapping, Sequence

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.own_module import bare_command
from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.protocol import Record, split_record
from ringreduce.launch.spawn.feeder import Feeder
from ringreduce.launch.spawn.lines import Lines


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
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unread: dict[int, bytes] = {}  # This is each descriptor's unfinished line.

    @abc.abstractmethod
    def command_for(self, rank: int) -> list[str]:
        """Return the command that starts this rank, perhaps along with others."""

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
        lines = Lines(self._cluster.launchers_address, self._cluster.ranks)
        self._lines = self.enter_context(contextlib.closing(lines))
        return self

    def _run(self, command: Sequence[str], has_rank_0: bool, first_input: bytes = b"") -> None:
        is_fed, stdin = has_rank_0 and self.feeds_input, None
        with contextlib.ExitStack() as ends:
            if is_fed or first_input or os.isatty(0):
                feeder = Feeder(first_input, relays_stdin=has_rank_0 and not is_fed)
                self.callback(feeder.close)
                ends.callback(os.close, stdin := feeder.outlet)
                (self if is_fed else ends).callback(os.close, feeder.inlet)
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
        self._processes.append(self.enter_context(process))
        self._unread |= {pipe.fileno(): b"" for pipe in (process.stdout, process.stderr) if pipe}

    def listen(self, seconds: float) -> list[tuple[bytes, Record | None]] | None:
        """Return each new line's own text and its record, or None if nothing comes in time."""
        events = select.poll()
        for descriptor in self._unread:
            events.register(descriptor, select.POLLIN)
        if not (ready := events.poll(seconds * 1000) if self._unread else []):
            if not self._unread:
                self.wait(seconds)
            return None
        heard = []
        for descriptor, _ in ready:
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
        import psutil

        for process in (each for each in self._processes if each.poll() is None):
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            process.kill()
