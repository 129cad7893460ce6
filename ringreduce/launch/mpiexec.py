"""Finds the launcher of the MPI that the ranks will load, and writes its command line."""

import enum
import os
import shlex
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringreduce.core.launchers import HOW_TO_GET_MPI, PARENT_VARIABLE
from ringreduce.launch.cores import usable_cores

# mpiexec reads a lone ":" and some options even after the program's name, so the command goes
# past it in a variable.
_COMMAND_VARIABLE = "_RINGREDUCE_COMMAND"
_STARTUP = Path(__file__).with_name("startup")
_AS_HOROVOD = Path(__file__).with_name("as_horovod")
_LONGEST_COMMAND = 120_000  # Linux allows a variable 128 KiB


class LaunchError(Exception):
    """The job cannot be started; the message says what to do."""


class Flavor(enum.Enum):
    OPEN_MPI = enum.auto()
    HYDRA = enum.auto()  # MPICH, Intel MPI and their relatives


@dataclass(frozen=True)
class Launcher:
    path: Path
    flavor: Flavor


@dataclass(frozen=True)
class Plan:
    argv: list[str]
    environ: dict[str, str]


def plan_job(
    ranks: int, command: Sequence[str], environ: Mapping[str, str], as_horovod: bool = False
) -> Plan:
    """How to run `command` as `ranks` ranks on this host."""
    env = dict(environ)
    env.pop(PARENT_VARIABLE, None)
    # As if the environment that ringrun came from were activated.
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    _check_program(command[0], env["PATH"])
    if as_horovod:
        _put_on_python_path(env, _AS_HOROVOD)
    cores = usable_cores()
    if not env.get("OMP_NUM_THREADS"):  # OpenBLAS, MKL and PyTorch follow it too
        env["OMP_NUM_THREADS"] = str(max(1, cores // ranks))

    launcher = find_launcher(env)
    if launcher is None:
        if ranks == 1:
            return Plan(list(command), env)
        raise LaunchError(f"{ranks} ranks need an MPI, and none was found. {HOW_TO_GET_MPI}")

    env[_COMMAND_VARIABLE] = shlex.join(command)
    if len(os.fsencode(env[_COMMAND_VARIABLE])) > _LONGEST_COMMAND:
        raise LaunchError(
            f"the command is longer than {_LONGEST_COMMAND} bytes. Put its arguments in a file."
        )
    # Pinned to one core, a rank could not use its threads.
    options, rank = [], ["/bin/sh", str(_STARTUP / "report_kill.sh")]
    if launcher.flavor is Flavor.OPEN_MPI:
        options = ["--bind-to", "none", "--oversubscribe", "--allow-run-as-root"]
        rank = ["/bin/sh", "-c", f'eval "exec ${_COMMAND_VARIABLE}"']
        if ranks > cores:
            env.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    else:
        env.setdefault("I_MPI_PIN", "0")
    _put_on_python_path(env, _STARTUP)
    env["PATH"] += os.pathsep + str(launcher.path.parent)  # for its helper programs
    return Plan([str(launcher.path), *options, "-n", str(ranks), *rank], env)


def _put_on_python_path(env: dict[str, str], folder: Path) -> None:
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))


def find_launcher(environ: Mapping[str, str]) -> Launcher | None:
    beside_library = (str(prefix / "bin") for prefix in _library_prefixes(environ))
    for directories in (*beside_library, environ.get("PATH", "")):
        for name in ("mpiexec", "mpirun"):
            if path := shutil.which(name, path=directories):
                return Launcher(Path(path), _flavor(path))
    return None


def _library_prefixes(environ: Mapping[str, str]) -> Iterator[Path]:
    """Where mpi4py looks for an MPI library, in its order."""
    if chosen := environ.get("MPI4PY_LIBMPI"):
        for entry in map(Path, chosen.split(os.pathsep)):
            if entry.exists():
                yield (entry if entry.is_dir() else entry.parent).absolute().parent
        return
    venv = [sys.exec_prefix] if sys.exec_prefix != sys.base_exec_prefix else []
    user = [site.getuserbase()] if site.ENABLE_USER_SITE else []
    for prefix in map(Path, (*venv, *user, *site.PREFIXES)):
        if prefix != Path("/usr") and any(prefix.glob("lib/libmpi.so*")):
            yield prefix


def _flavor(path: str) -> Flavor:
    try:
        result = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(f"{path} does not run ({error}). Reinstall that MPI.") from error
    is_open_mpi = any(name in result.stdout for name in (b"Open MPI", b"OpenRTE"))
    return Flavor.OPEN_MPI if is_open_mpi else Flavor.HYDRA


def _check_program(program: str, search_path: str) -> None:
    if shutil.which(program, path=search_path):
        return
    if program.endswith(".py"):
        raise LaunchError(f"{program!r} is not a program. Put `python` before it.")
    raise LaunchError(f"no program {program!r} was found. Check its name, or give its full path.")
