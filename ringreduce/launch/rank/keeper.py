"""The keeper, which a spawner starts in place of each rank. It runs the rank, and tells ringrun.

Launchers such as mpiexec differ in how they tag output, report a failure and clear up, so keepers
do that instead. A keeper shares its rank's process group, so the launcher's signals reach both.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import NoReturn

from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.environment import REPORT_VARIABLE, place_of, rank_environment
from ringreduce.launch.rank.protocol import Briefing, Record
from ringreduce.launch.rank.signals import CAUGHT, STOPPING, Signals, open_line
from ringreduce.launch.rank.tie import tie_to_parent

_SECONDS_FOR_RINGRUN = 5
_SECONDS_FOR_LAST_OUTPUT = 0.5
_NOT_STARTED = 127  # as in a shell


class Keeper:
    def __init__(
        self, number: int, briefing: Briefing, place: dict[str, int], line: socket.socket | None
    ) -> None:
        """ringrun knows it by the `number`, which is the rank unless the job is elastic."""
        self._briefing = briefing
        self._place, self._rank = place, number
        self._launcher = os.getppid()
        self._signals, self._line = Signals(), line
        self._stopped = self._is_held = False
        self._streams: dict[int, bytes] = {}  # the kind of record for each descriptor
        self._events = select.poll()
        os.set_blocking(2, True)
        self._events.register(2, 0)  # An error on stderr means that the launcher is gone.
        if self._line:
            self._events.register(self._line, select.POLLIN)
        self._alarm, wake_up = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._events.register(self._alarm, select.POLLIN)
        signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
        for number in (*CAUGHT, signal.SIGCHLD):
            signal.signal(number, self._on_signal)

    def run(self) -> NoReturn:
        try:
            self._keep()
        except Exception:
            sys.excepthook(*sys.exc_info())
        # End by a signal, since MPICH's launcher may overlook a process that merely exits.
        self._kill_all()

    def _keep(self) -> None:
        self._send(protocol.STARTED, os.fsencode(os.uname().nodename))
        status = self._run_rank()
        self._is_held = self._briefing.holds_job_open and self._rank == 0
        self._send(protocol.STOPPED if self._stopped else protocol.ENDED, b"%d" % status)
        if status == 0:
            # Its background processes would outlive the job, or keep MPICH's from ending.
            self._signals.send_to_group(signal.SIGTERM)
            while self._is_held and not self._stopped:
                self._relay(1)
            os._exit(0)
        # Wait for ringrun, since a launcher that sees the failure may drop the records about it,
        # and would end ranks that are still saving their work.
        deadline = time.monotonic() + _SECONDS_FOR_RINGRUN
        while not self._stopped and (self._signals.is_in_grace or time.monotonic() < deadline):
            self._relay(_SECONDS_FOR_LAST_OUTPUT)

    def _run_rank(self) -> int:
        try:
            child = self._start()
        except OSError as error:
            problem = f"{os.fsdecode(error.filename or b'the rank')}: {error.strerror}\n"
            self._send(protocol.STDERR, os.fsencode(problem))
            return _NOT_STARTED
        self._signals.child, last_sign = child.pid, time.monotonic()
        while child.poll() is None:
            self._signals.follow_up()
            self._relay(0.05 if self._signals.is_in_grace else 1)
            if time.monotonic() - last_sign >= protocol.SECONDS_BETWEEN_SIGNS_OF_LIFE:
                self._send(protocol.ALIVE, protocol.FROZEN * self._signals.is_frozen())
                last_sign = time.monotonic()
        self._signals.child = 0
        # What the rank has left running may hold its streams open for ever.
        deadline = time.monotonic() + _SECONDS_FOR_LAST_OUTPUT
        while self._streams and (left := deadline - time.monotonic()) > 0:
            self._relay(left)
        self._relay(0)
        return child.returncode

    def _start(self) -> subprocess.Popen[bytes]:
        stdout, stderr = map(
            self._open, (protocol.STDOUT, protocol.STDERR), self._briefing.terminals
        )
        report = self._open(protocol.REPORT, None)
        os.set_inheritable(report, True)
        environment = rank_environment(self._briefing, self._place)
        environment[REPORT_VARIABLE] = b"%d:%d" % (report, os.fstat(report).st_ino)
        keeper = os.getpid()
        try:
            return subprocess.Popen(
                self._briefing.command,
                cwd=self._briefing.folder,
                env=environment,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # MPI reaches its launcher through an inherited descriptor.
                preexec_fn=lambda: tie_to_parent(keeper, signal.SIGKILL),
            )
        finally:
            for descriptor in (stdout, stderr, report):
                os.close(descriptor)

    def _open(self, kind: bytes, terminal: tuple[int, int] | None) -> int:
        """Open a pipe or a terminal to relay from, and return the rank's end of it."""
        ours, theirs = (terminal and _open_terminal(*terminal)) or os.pipe()
        os.set_blocking(ours, False)
        self._streams[ours] = kind
        self._events.register(ours, select.POLLIN)
        return theirs

    def _relay(self, seconds: float) -> None:
        ready = dict(self._events.poll(seconds * 1000))
        if 2 in ready or os.getppid() != self._launcher:
            self._outlive_launcher()
        if self._alarm in ready:
            os.read(self._alarm, 4096)
        # Read in the order of opening, so that a report follows the output that came before it.
        for descriptor, kind in list(self._streams.items()):
            data, is_open = _read_waiting(descriptor)
            if data:
                self._send(kind, data)
            if kind == protocol.REPORT:
                self._signals.read_report(data)
            if not is_open:
                self._events.unregister(descriptor)
                del self._streams[descriptor]
        if self._line and self._line.fileno() in ready:
            self._take_order(self._line)

    def _take_order(self, line: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if len(order := line.recv(2, socket.MSG_WAITALL)) == 2:
                self._signals.obey(order[:1], order[1])
                if order[:1] == protocol.CLEAR_UP:
                    line.send(protocol.CLEAR_UP)
                return
        self._events.unregister(line)
        self._line = None

    def _send(self, kind: bytes, data: bytes) -> None:
        try:
            for block in Record(self._rank, kind, data).encoded():
                os.write(2, block)
        except OSError:
            self._outlive_launcher()

    def _on_signal(self, number: int, _: object) -> None:
        self._stopped |= number in STOPPING
        self._is_held &= number != signal.SIGUSR1
        if number != signal.SIGCHLD:
            self._signals.received(number)

    def _outlive_launcher(self) -> NoReturn:
        # The rank may have noticed too, and needs time to remove the launcher's shared memory.
        time.sleep(_SECONDS_FOR_LAST_OUTPUT)
        self._kill_all()

    def _kill_all(self) -> NoReturn:
        os.kill(0 if self._signals.leads_group else os.getpid(), signal.SIGKILL)
        os._exit(1)  # The first process of a container cannot kill itself.


def _read_waiting(descriptor: int) -> tuple[bytes, bool]:
    """Return up to a pipe's worth, which a terminal gives in pieces, and whether more may come."""
    data = b""
    try:
        while len(data) < 1 << 16:
            if not (piece := os.read(descriptor, 1 << 16)):
                return data, False
            data += piece
    except OSError as error:  # A terminal signals its end with an error.
        return data, isinstance(error, BlockingIOError)
    return data, True


def _open_terminal(columns: int, lines: int) -> tuple[int, int] | None:
    import fcntl
    import struct
    import termios

    with contextlib.suppress(OSError):  # A container may have no terminals.
        ours, theirs = os.openpty()
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST  # Otherwise each "\n" would gain a "\r".
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
        return ours, theirs
    return None


def main(_: list[str]) -> NoReturn:
    """mpiexec starts this. Its ranks meet through MPI, so they are not told where ringrun is."""
    place = place_of([])
    rank = place["HOROVOD_RANK"]
    keeper = Keeper(rank, Briefing.take_from(os.environ), place, open_line(rank))
    del os.environ[protocol.LAUNCHER_VARIABLE], os.environ[protocol.SECRET_VARIABLE]
    keeper.run()
