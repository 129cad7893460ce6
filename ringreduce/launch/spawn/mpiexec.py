"""Finds the launcher of the MPI that the ranks will load, and starts all ranks through it."""

import enum
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.own_module import bare_command
from ringreduce.launch.rank.protocol import LAUNCHER_VARIABLE, SECRET_VARIABLE
from ringreduce.launch.request.hosts import HOSTFILE_VARIABLES
from ringreduce.launch.spawn.spawner import Spawner

STARTUP = Path(__file__).parents[1] / "rank/startup"
_SSH = str(STARTUP / "ringrun-ssh")
# Horovod's manual has these, and Open MPI 5 takes them only with two dashes.
_RESPELT = {f"-{name}": f"--{name}" for name in ("bind-to", "map-by", "rank-by", "mca")}
_HARMLESS = (
    b"Forwarding signal",  # Open MPI 4 says this of the SIGUSR1 that lets a job close.
    b"failed in parent with errno=Permission denied",  # Its ssh called setpgid first.
)


class Flavor(enum.Enum):
    OPEN_MPI = "Open MPI"
    HYDRA = "MPICH"  # and its relatives
    INTEL = "Intel MPI"


@dataclass(frozen=True)
class Mpiexec:
    path: Path
    flavor: Flavor

    def library_defaults(self) -> dict[str, str]:
        """Intel MPI finds no network without this variable, and its wheel does not set it."""
        providers = self.path.parent.parent / "lib/libfabric"
        is_wheel = self.flavor is Flavor.INTEL and providers.is_dir()
        return {"FI_PROVIDER_PATH": str(providers)} if is_wheel else {}

    def drops_last_output(self, cluster: Cluster) -> bool:
        """Open MPI's mpiexec exits while output from other hosts is still queued."""
        return self.flavor is Flavor.OPEN_MPI and not cluster.is_local


class MpiexecSpawner(Spawner):
    """One mpiexec starts all ranks, so it runs once the last has been asked for."""

    name = "mpiexec"

    def __init__(
        self,
        mpiexec: Mpiexec,
        cluster: Cluster,
        extra: Sequence[str],
        exported: list[str],
        environ: Mapping[str, str],
    ) -> None:
        """`extra` are the user's own arguments. The `exported` variables reach all hosts."""
        self._unasked = set(range(cluster.ranks))
        self._is_held_open = mpiexec.drops_last_output(cluster)
        program = bare_command("keeper")
        # These would make mpiexec use hosts of its own choice. The briefing restores them.
        hidden = (*HOSTFILE_VARIABLES, "PBS_", *["SLURM"] * (not cluster.by_slurm))
        env = {name: value for name, value in environ.items() if not name.startswith(hidden)}
        env["PATH"] += os.pathsep + str(mpiexec.path.parent)  # Its helper programs are there.
        if cluster.ssh:
            env["_RINGREDUCE_SSH"] = shlex.join(cluster.ssh.command)
        # The keeper's interpreter may need LD_LIBRARY_PATH in order to start.
        exported = [*exported, LAUNCHER_VARIABLE, SECRET_VARIABLE]
        exported += ["LD_LIBRARY_PATH"] * ("LD_LIBRARY_PATH" in env)
        ranks = ["-n", str(cluster.ranks), *program]
        if mpiexec.flavor is Flavor.OPEN_MPI:
            options, defaults = _for_open_mpi(cluster, extra, exported)
        else:
            options, defaults = _for_hydra(cluster, extra, exported, mpiexec.flavor is Flavor.INTEL)
        if mpiexec.flavor is Flavor.INTEL and not cluster.is_local:  # Its -hosts takes no counts.
            each = ([":", "-host", name, "-n", str(n), *program] for name, n in cluster.hosts)
            ranks = [word for words in each for word in words][1:]
        self._command = [str(mpiexec.path), *options, *ranks]
        super().__init__(cluster, defaults | env)

    def command_for(self, rank: int) -> list[str]:
        return self._command

    def start(self, rank: int) -> None:
        self._unasked.remove(rank)
        if not self._unasked:
            self._run(self._command, has_rank_0=True)

    def _terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def all_ranks_ended(self) -> None:
        if self._is_held_open:
            self.send_signal(signal.SIGUSR1)

    def is_noise(self, message: bytes) -> bool:
        return any(words in message for words in _HARMLESS)


def _for_open_mpi(
    cluster: Cluster, extra: Sequence[str], exported: list[str]
) -> tuple[list[str], dict[str, str]]:
    extra = [_RESPELT.get(word, word) for word in extra]
    # Pinned to one core, a rank could not use its threads.
    wanted = [["--bind-to", "none"], ["--oversubscribe"], ["--allow-run-as-root"]]
    if not cluster.is_local:
        wanted += [["--map-by", "slot"], ["-H", ",".join(map(str, cluster.hosts))]]
    given = {word.partition("=")[0] for word in extra}  # Open MPI refuses a repeated option.
    options = [word for option in wanted if option[0] not in given for word in option]
    options += [word for name in exported for word in ("-x", name)]

    settings = {}  # by their names in versions 4 and 5
    if cluster.ssh:
        settings["plm_rsh_agent", "plm_ssh_agent"] = _SSH
        # Otherwise hosts would start each other, without our ssh options.
        settings["plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn"] = "1"
        settings["orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames"] = "1"
    if cluster.network and cluster.network.control_subnets:
        subnets = ",".join(cluster.network.control_subnets)
        settings["oob_tcp_if_include", "oob_tcp_if_include"] = subnets
    variables = {}
    for (old, new), value in settings.items():
        variables[f"OMPI_MCA_{old}"] = variables[f"PRTE_MCA_{new}"] = value
    return options + extra, variables


def _for_hydra(
    cluster: Cluster, extra: Sequence[str], exported: list[str], is_intel: bool
) -> tuple[list[str], dict[str, str]]:
    options, variables = [], {"I_MPI_PIN": "0"}
    if not cluster.is_local:
        options += ["-genvlist", ",".join(exported)]
        options += [] if is_intel else ["-hosts", ",".join(map(str, cluster.hosts))]
        variables["I_MPI_JOB_RESPECT_PROCESS_PLACEMENT"] = "0"
    if cluster.by_slurm and is_intel:  # Given a list of hosts, Intel MPI would use ssh.
        options += ["-bootstrap", "slurm"]
    if cluster.ssh:
        word = "-bootstrap" if is_intel else "-launcher"
        options += [word, "ssh", f"{word}-exec", _SSH]
        variables["I_MPI_HYDRA_BRANCH_COUNT"] = "0"  # Hosts must not start each other.
    if cluster.network and cluster.network.launchers_address:
        options += ["-localhost", cluster.network.launchers_address]
    return [*options, *extra], variables


def find_mpiexec(environ: Mapping[str, str]) -> Mpiexec | None:
    beside_library = (str(prefix / "bin") for prefix in _library_prefixes(environ))
    for directories in (*beside_library, environ.get("PATH", "")):
        for name in ("mpiexec", "mpirun"):
            if path := shutil.which(name, path=directories):
                return Mpiexec(Path(path), _flavor(path))
    return None


def _library_prefixes(environ: Mapping[str, str]) -> Iterator[Path]:
    """Yield the prefixes in which mpi4py looks for an MPI library, in its order."""
    if chosen := environ.get("MPI4PY_LIBMPI"):
        for entry in map(Path, chosen.split(os.pathsep)):
            if entry.exists():
                folder = (entry if entry.is_dir() else entry.parent).absolute()
                # The library may be in lib/x86_64-linux-gnu or lib/release.
                yield from folder.parents[:2]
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
    if b"Open MPI" in result.stdout or b"OpenRTE" in result.stdout:
        return Flavor.OPEN_MPI
    return Flavor.INTEL if b"Intel(R) MPI" in result.stdout else Flavor.HYDRA
