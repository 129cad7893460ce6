"""Runs the user's script that lists the hosts, once a second."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping

from ringreduce.launch.errors import LaunchError
from ringreduce.launch.request.hosts import Host, hosts_listed, merged, small_text

_SECONDS_BETWEEN_RUNS = 1
_LONGEST_COMPLAINT = 300


class Discovery(contextlib.AbstractContextManager["Discovery"]):
    """`hosts` is the last good list. The script has `seconds` for each run, or 0 for no limit."""

    def __init__(
        self,
        script: str,
        slots: int | None,
        environ: Mapping[str, str],
        seconds: float,
        say: Callable[[str], None],
    ) -> None:
        self._script, self._slots, self._environ = script, slots or 1, environ
        self._seconds, self._say = seconds, say
        self._closed = threading.Event()
        self._running: subprocess.Popen[bytes] | None = None
        self.hosts = self._ask()
        self._thread = threading.Thread(target=self._run, name="ringreduce discovery", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        while self._thread.is_alive():
            self._kill_script()
            self._thread.join(0.05)

    def _run(self) -> None:
        has_failed = False
        while not self._closed.wait(_SECONDS_BETWEEN_RUNS):
            try:
                self.hosts, has_failed = self._ask(), False
            except (LaunchError, OSError) as error:
                if not has_failed and not self._closed.is_set():
                    self._say(f"{error} The last good list of hosts stays in use.")
                has_failed = True

    def _ask(self) -> list[Host]:
        # Horovod gives the text to a shell. A file's name is never read as a command line here.
        is_file = os.path.isfile(self._script)
        command = ['"$0"', os.path.abspath(self._script)] if is_file else [self._script]
        what = f"the discovery script {self._script}"
        if is_file and not os.access(self._script, os.X_OK):
            raise LaunchError(f"{what} cannot be run. Make it executable with chmod +x.")
        # A process that the script leaves running would hold a pipe open.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            self._running = script = subprocess.Popen(
                ["/bin/sh", "-c", *command],
                env=self._environ,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            try:
                status = script.wait(self._seconds or None)
            except subprocess.TimeoutExpired:
                raise LaunchError(
                    f"{what} did not end within {self._seconds:g} s. --start-timeout sets this."
                ) from None
            finally:
                self._kill_script()
                script.wait()
            out.seek(0)
            err.seek(0)
            if status:
                said = " ".join(err.read(_LONGEST_COMPLAINT).decode(errors="replace").split())
                raise LaunchError(f"{what} failed with status {status}{f' ({said})' * bool(said)}.")
            try:
                listed = hosts_listed(small_text(out, what, "list of hosts"), what, self._slots)
            except ValueError as error:
                raise LaunchError(f"{str(error).rstrip('.')}.") from None
        return merged(listed)

    def _kill_script(self) -> None:
        if (script := self._running) and script.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
