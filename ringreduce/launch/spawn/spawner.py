"""The interface between the supervisor and each way of starting ranks."""

import abc
import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ringreduce.launch.own_module import bare_command
from ringreduce.launch.rank.protocol import Record, split_record
from ringreduce.launch.spawn.witness import Witness


class Spawner(contextlib.ExitStack, abc.ABC):
    """Starts each rank under a keeper, which sends records of the rank's output and of its end.

    A subclass says which processes to run, such as one mpiexec. Their output carries the records.
    """

    NAME: str  # Messages use this name for those processes.

    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__()
        self.feeds_input = False  # If this is set, rank 0 reads from `feed`, and not our stdin.
        self._environ = environ
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unread: dict[int, bytes] = {}  # This is each descriptor's unfinished line.

    @abc.abstractmethod
    def command_for(self, rank: int) -> list[str]:
        """Return the command that starts this rank, perhaps along with others."""

    @abc.abstractmethod
    def start(self, rank: int) -> None:
        """Start one rank. That may be put off until all have been asked for."""

    def all_ranks_ended(self) -> None:
        """The supervisor calls this once it has the last record of every rank."""

    def is_noise(self, message: bytes) -> bool:
        """Does this line, which is not a record, mean nothing to the user?"""
        return False

    def __enter__(self) -> "Spawner":
        self._witness = self.enter_context(contextlib.closing(Witness()))
        return self

    def _run(self, command: Sequence[str], stdin: int | None = None) -> None:
        process = subprocess.Popen(
            [*bare_command("tie"), str(os.getpid()), *command],
            env=self._environ,
            stdin=subprocess.PIPE if self.feeds_input and stdin is None else stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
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

    def status(self) -> int | None:
        """Return None while a process runs, and then the first status that is not 0, or 0."""
        statuses = [process.poll() for process in self._processes]
        return None if None in statuses else next(filter(None, statuses), 0)

    def feed(self, data: bytes) -> None:
        if stdin := self._processes[0].stdin:
            with contextlib.suppress(BrokenPipeError):
                stdin.write(data)

    def send_signal(self, number: int) -> None:
        # Ctrl-C has reached our whole group, and mpiexec would not clear up after a second one.
        if number != signal.SIGINT or not self._witness.was_interrupted():
            for process in self._processes:
                process.send_signal(number)

    def kill(self) -> None:
        """Kill our processes. That ends their helpers on other hosts, and so the keepers there."""
        import psutil

        for process in (each for each in self._processes if each.poll() is None):
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            process.kill()
