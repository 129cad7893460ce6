"""Turns options and a command into all that is needed to start a job."""

import contextlib
import os
import random
import re
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from ringreduce._version import __version__
from ringreduce.core.checks import non_negative
from ringreduce.core.process.environment import ADDRESSES_VARIABLE, PARENT_VARIABLE
from ringreduce.core.process.invitation import TORCHRUN_VARIABLE, WORKER_VARIABLE
from ringreduce.core.settings import Settings, read_settings, seconds
from ringreduce.launch.cluster.cluster import Cluster, choose_cluster
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.rank.protocol import SECRET_VARIABLE, Briefing
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.spawn.direct import DirectSpawner
from ringreduce.launch.spawn.mpiexec import STARTUP, MpiexecSpawner, find_mpiexec
from ringreduce.launch.spawn.spawner import Spawner

_AS_HOROVOD = Path(__file__).parent / "rank/as_horovod"
_LONGEST_COMMAND = 120_000
_START_SECONDS = 30.0

# These describe this host or this login, so other hosts keep their own.
_STAYS_HERE = re.compile(
    r"HOST(NAME)?|DISPLAY|XAUTHORITY|TMPDIR|OLDPWD|_|KRB5CCNAME|DBUS_\w+|SSH_\w+|BASH_FUNC_.*"
    r"|XDG_(RUNTIME|SESSION)_\w+|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|_RINGREDUCE_\w+"
)
# What mpiexec sets for a rank must win.
_MPIS_OWN = ("OMPI_", "PRTE_", "PMI_", "PMIX_", "HYDRA_", "MPI_LOCAL", "MPIR_CVAR_", "I_MPI_")
_TCP_ONLY = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^openib,uct,ofi,usnic",
    "UCX_TLS": "tcp,self",
    "FI_PROVIDER": "tcp",
}


@dataclass(frozen=True)
class Preparation:
    """What all ranks have in common, wherever they run."""

    options: LaunchOptions
    command: Sequence[str]
    env: dict[str, str]
    settings: Settings
    start_timeout: float

    def needs(self, *paths: str) -> dict[str, Any]:
        """Return what another host must have, in the form that cluster/probe.py checks."""
        return {
            "version": __version__,
            "paths": [__file__, *paths],
            "folder": os.getcwd(),
            "program": self.command[0],
            "search": self.env["PATH"],
        }

    def briefing(self, cluster: Cluster) -> dict[str, str]:
        return _briefing(self.options, self.command, self.env, cluster, False).as_variables()


def prepare(
    options: LaunchOptions, command: Sequence[str], environ: Mapping[str, str]
) -> Preparation:
    env = _job_environment(options, environ)
    settings = read_settings(env)  # A bad setting gives one message here, not one per rank.
    start_timeout = _start_timeout(options, env)
    _check_command(command, env["PATH"])
    return Preparation(options, command, env, settings, start_timeout)


@dataclass(frozen=True)
class LaunchPlan:
    spawner: Spawner
    cluster: Cluster
    settings: Settings
    start_timeout: float


def plan_job(
    options: LaunchOptions, command: Sequence[str], environ: Mapping[str, str], survey: bool = True
) -> LaunchPlan:
    """With `survey`, it checks the other hosts and chooses the network."""
    prepared = prepare(options, command, environ)
    env, start_timeout = prepared.env, prepared.start_timeout
    cluster = choose_cluster(options, env)
    mpiexec = None if options.no_mpi else find_mpiexec(env)
    if mpiexec and cluster.leaves_first_component:
        raise LaunchError(
            "mpiexec cannot span the parts of a heterogeneous Slurm job. Add --no-mpi, or choose "
            "nodes of the first part with -H."
        )
    if mpiexec:
        _put_on_python_path(env, STARTUP)
        env = mpiexec.library_defaults() | env
    if survey:
        needs = prepared.needs(*([str(mpiexec.path)] if mpiexec else []))
        cluster = cluster.surveyed(options, needs, start_timeout)

    is_held = bool(mpiexec and mpiexec.drops_last_output(cluster))
    briefing = _briefing(options, command, env, cluster, is_held).as_variables()
    spawner: Spawner = (
        MpiexecSpawner(mpiexec, cluster, options.mpi_args, list(briefing), env | briefing)
        if mpiexec
        else DirectSpawner(cluster, briefing, env)
    )
    return LaunchPlan(spawner, cluster, prepared.settings, start_timeout)


def _job_environment(options: LaunchOptions, environ: Mapping[str, str]) -> dict[str, str]:
    env = {**environ, **(_TCP_ONLY if options.tcp_only else {}), **options.variables}
    # These are another job's.
    for name in (PARENT_VARIABLE, TORCHRUN_VARIABLE, SECRET_VARIABLE, WORKER_VARIABLE):
        env.pop(name, None)
    # Commands are found as if ringrun's own Python environment were activated.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    # Buffered output would come late, and the last of it would be lost when the job is ended.
    env.setdefault("PYTHONUNBUFFERED", "1")
    if options.as_horovod:
        _put_on_python_path(env, _AS_HOROVOD)
    return env


def _briefing(
    options: LaunchOptions,
    command: Sequence[str],
    env: Mapping[str, str],
    cluster: Cluster,
    is_held: bool,
) -> Briefing:
    def travels(name: str) -> bool:
        set_by_srun = cluster.by_slurm and name.startswith("SLURM")
        return name in options.variables or not (set_by_srun or _STAYS_HERE.fullmatch(name))

    variables = {name: value for name, value in env.items() if travels(name)}
    defaults = {name: variables.pop(name) for name in [*variables] if name.startswith(_MPIS_OWN)}
    by_address = cluster.variables_by_address()
    first = "127.0.0.1" if cluster.is_local else next(iter(by_address), cluster.hosts[0].name)
    defaults |= {"MASTER_ADDR": first, "MASTER_PORT": str(unused_port())}
    named = zip(cluster.machines, by_address, strict=True)
    variables[ADDRESSES_VARIABLE] = " ".join(f"{each.name}={address}" for each, address in named)
    # Open MPI refuses to be given interfaces both to include and to exclude.
    if "btl_tcp_if_exclude" in " ".join([*env, *options.mpi_args]):
        for each in by_address.values():
            del each["OMPI_MCA_btl_tcp_if_include"]
    return Briefing(
        list(map(os.fsencode, command)),
        os.getcwdb(),
        _encoded(variables),
        _encoded(defaults),
        {address: _encoded(each) for address, each in by_address.items()},
        _terminal_sizes(options, cluster.ranks),
        is_held,
    )


def unused_port() -> int:
    """Pick one below those that Linux hands out, so that it is likely to be free on any host."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 20):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            break
    return port


def _terminal_sizes(options: LaunchOptions, ranks: int) -> tuple[tuple[int, int] | None, ...]:
    """Return the columns and lines left to ranks on stdout and stderr, if they are terminals."""

    def size_of(stream: TextIO) -> tuple[int, int] | None:
        if not stream.isatty():
            return None
        columns, lines = os.get_terminal_size(stream.fileno())
        return max(20, (columns or 80) - len(options.tag_of(0, ranks))), lines or 24

    return size_of(sys.stdout), size_of(sys.stderr)


def _encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def _start_timeout(options: LaunchOptions, env: Mapping[str, str]) -> float:
    if options.start_timeout is not None:
        return non_negative(options.start_timeout, "start_timeout")
    text = env.get("HOROVOD_START_TIMEOUT", "").strip()
    try:
        return seconds(text) if text else _START_SECONDS
    except ValueError as expected:
        raise ValueError(f"HOROVOD_START_TIMEOUT is {text!r}, but must be {expected}") from None


def _put_on_python_path(env: dict[str, str], folder: Path) -> None:
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))


def _check_command(command: Sequence[str], search_path: str) -> None:
    program = command[0]
    if sum(len(os.fsencode(word)) + 1 for word in command) > _LONGEST_COMMAND:
        raise LaunchError(
            f"the command is longer than {_LONGEST_COMMAND} bytes. Put its arguments in a file."
        )
    if shutil.which(program, path=search_path):
        return
    if program.endswith(".py"):
        raise LaunchError(f"{program!r} is not a program. Put `python` before it.")
    raise LaunchError(f"no program {program!r} was found. Check its name, or give its full path.")
