"""Reaches the other hosts before mpiexec does, which would hang or fail without naming one."""

import abc
import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ringreduce.launch.cluster import probe, slurm
from ringreduce.launch.cluster.probe import Machine
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.own_module import as_main
from ringreduce.launch.request.options import LaunchOptions

_AT_ONCE = 64
_PROBLEMS_SHOWN = 8
_NOT_FOUND = 127
_SECONDS_TO_ANSWER = 3
_ACCEPT_NEW = ["-o", "StrictHostKeyChecking=accept-new"]
_ARRIVED = "ringrun-has-arrived"
# The interpreter may need these to start, and ssh does not pass them on.
_PYTHONS_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")

_T = TypeVar("_T")


class Unreachable(LaunchError):
    """Some hosts could not be asked, but nothing is wrong with those that answered."""


class Remote(abc.ABC):
    """A way to run a shell command on another host."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._survey_seconds = 0.0

    @abc.abstractmethod
    def _command_on(self, name: str, command: str) -> list[str]: ...

    def survey(self, names: Sequence[str], needs: dict[str, Any], seconds: float) -> list[Machine]:
        """Run probe.py on each host, and raise unless all of them have what the job `needs`."""
        start = time.monotonic()
        results = _on_each(names, lambda name: self._probe(name, needs, seconds))
        self._survey_seconds = time.monotonic() - start
        if problems := [result for result in results if isinstance(result, LaunchError)]:
            hidden = len(problems) - _PROBLEMS_SHOWN
            more = [f"{hidden} more hosts have problems."] if hidden > 0 else []
            kind = Unreachable if set(map(type, problems)) == {Unreachable} else LaunchError
            raise kind("\n".join([*map(str, problems[:_PROBLEMS_SHOWN]), *more]))
        return [result for result in results if isinstance(result, Machine)]

    def python_on(self, name: str, arguments: Sequence[str]) -> list[str]:
        return self._command_on(name, f"exec {self._python(*arguments)}")

    def unreachable(self, names: Sequence[str]) -> list[str]:
        return self._failing(names, "true")

    def unable_to_call(self, names: Sequence[str], own_address: str) -> list[str]:
        """Return the hosts that cannot connect to this one, as a job's processes must."""
        with socket.create_server((own_address, 0), backlog=len(names)) as server:
            call = f"import socket; socket.create_connection({server.getsockname()}, 10)"
            return self._failing(names, self._python("-c", call))

    def _failing(self, names: Sequence[str], command: str) -> list[str]:
        seconds = _SECONDS_TO_ANSWER + 2 * self._survey_seconds

        def works(name: str) -> bool:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self._run(self._command_on(name, command), seconds).returncode == 0
            return False

        return [name for name, ok in zip(names, _on_each(names, works), strict=True) if not ok]

    def _python(self, *arguments: str) -> str:
        kept = [f"{key}={self._environ[key]}" for key in _PYTHONS_VARIABLES if key in self._environ]
        return shlex.join(["env", *kept, sys.executable, *arguments])

    def _probe(self, name: str, needs: dict[str, Any], seconds: float) -> Machine | LaunchError:
        command = self._python(*as_main(probe.__name__))
        by_hand = f"`{shlex.join(self._command_on(name, 'true'))}`"
        try:
            argv = self._command_on(name, f"echo {_ARRIVED}; {command}")
            result = self._run(argv, seconds, json.dumps(needs))
        except subprocess.TimeoutExpired:
            return Unreachable(
                f"host {name} did not answer within {seconds:g} s. Check that {by_hand} works, or "
                "raise --start-timeout."
            )
        said = (result.stderr.strip().splitlines() or [f"status {result.returncode}"])[-1]
        if _ARRIVED not in result.stdout:
            return Unreachable(
                f"host {name} cannot be reached ({said}). Make {by_hand} work with no password."
            )
        if result.returncode == _NOT_FOUND:
            return LaunchError(
                f"host {name} cannot run {sys.executable} ({said}). Install the same Python "
                "environment at that path on every host."
            )
        if probe.MARK not in result.stdout:
            return LaunchError(
                f"host {name} cannot load ringreduce in {sys.executable} ({said}). Install it "
                "there as it is here."
            )
        description = json.loads(result.stdout.partition(probe.MARK)[2].splitlines()[0])
        if description["problem"]:
            return LaunchError(f"host {name} {description['problem']}.")
        return Machine.from_description(name, description)

    def _run(
        self, argv: list[str], seconds: float, stdin: str = ""
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            argv,
            env=self._environ,
            input=stdin,
            capture_output=True,
            errors="replace",
            timeout=seconds or None,
        )


class Ssh(Remote):
    def __init__(
        self, options: LaunchOptions, environ: Mapping[str, str], names: Sequence[str]
    ) -> None:
        super().__init__(environ)
        program = shutil.which("ssh", path=environ.get("PATH"))
        if not program:
            raise LaunchError("other hosts are reached by ssh, which is missing. Install OpenSSH.")
        self.command = [program, "-o", "BatchMode=yes"]
        if options.ssh_port:
            self.command += ["-p", str(options.ssh_port)]
        if key := options.ssh_identity_file:
            self.command += ["-i", os.path.abspath(os.path.expanduser(key))]
            if not os.path.isfile(self.command[-1]):
                raise ValueError(f"there is no identity file {key}")
        # Nobody can answer ssh's question about an unknown host, so accept it where ssh would ask.
        configs = _on_each(names, lambda name: self._run([*self.command, "-G", name], 0).stdout)
        pairs = zip(names, configs, strict=True)
        self._asking = {name for name, config in pairs if "stricthostkeychecking ask" in config}
        if len(self._asking) == len(names):  # Otherwise mpiexec relies on keys saved by the survey.
            self.command += _ACCEPT_NEW
            self._asking.clear()

    def _command_on(self, name: str, command: str) -> list[str]:
        return [*self.command, *_ACCEPT_NEW * (name in self._asking), name, command]


class Srun(Remote):
    def __init__(self, environ: Mapping[str, str]) -> None:
        super().__init__(environ)
        parts = list(enumerate(slurm.components(environ)))
        self.part_of = {host.name: part for part, hosts in reversed(parts) for host in hosts}

    def _command_on(self, name: str, command: str) -> list[str]:
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={name}", "--mpi=none", "--cpu-bind=none"]
        step += [f"--het-group={self.part_of[name]}"] * bool(self.part_of.get(name))
        # An inherited SSH_CONNECTION describes the user's login, not the route to a node.
        srun = ["env", "SLURM_OVERLAP=1", "SSH_CONNECTION=", "srun", "--quiet"]
        return [*srun, *step, "/bin/sh", "-c", command]


def address_of(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):  # It may be a name that only ssh knows.
        return ""


def names_of(machine: Machine, names: Sequence[str]) -> set[str]:
    """Return those of the `names` that refer to this machine."""

    def is_own(name: str) -> bool:
        if name.lower() in ("localhost", machine.hostname.lower()):
            return True
        address = address_of(name)
        return address.startswith("127.") or machine.interface_with(address) is not None

    return {name for name, own in zip(names, _on_each(names, is_own), strict=True) if own}


def _on_each(names: Sequence[str], call: Callable[[str], _T]) -> list[_T]:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(call, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
