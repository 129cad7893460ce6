"""What a caller asks of a job, whether by flags or through `ringreduce.run`."""

import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ringreduce.launch.request.hosts import Host

# horovodrun's flags for elastic mode, and what horovod.run calls them.
ELASTIC = {
    "--min-np": "min_np",
    "--max-np": "max_np",
    "--min-num-proc": "min_num_proc",
    "--max-num-proc": "max_num_proc",
    "--host-discovery-script": "host_discovery_script",
    "--slots-per-host": "slots",
    "--reset-limit": "reset_limit",
    "--blacklist-cooldown-range": "cooldown_range",
    "--elastic-timeout": None,
}
NO_ELASTIC = "ringreduce has no elastic mode. Give a fixed number of ranks and list of hosts."
# We tag the output ourselves, and mpiexec's tags would come without their lines.
_TAGGING = ("tag-output", "timestamp-output", "prepend-rank", "l")


@dataclass(frozen=True)
class LaunchOptions:
    ranks: int | None = None  # by default, one for each slot
    hosts: Sequence[Host] = ()
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    interfaces: Sequence[str] = ()  # names and subnets
    tcp_only: bool = False
    start_timeout: float | None = None
    grace_period: float = 30.0
    no_mpi: bool = False
    mpi_args: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    as_horovod: bool = False
    output_folder: str | None = None
    tags: bool = True
    timestamps: bool = False
    verbose: bool = False

    def tag_of(self, rank: int, ranks: int) -> bytes:
        """Each line of the rank's output starts with this."""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S ") if self.timestamps else ""
        return (stamp + (f"[{rank}]".ljust(len(f"[{ranks - 1}] ")) if self.tags else "")).encode()


def split_interfaces(lists: Iterable[str]) -> list[str]:
    return [name for each in lists for name in each.replace(",", " ").split()]


def split_mpi_args(text: str) -> tuple[list[str], list[str]]:
    """Separate mpiexec's arguments from the variables given by -x, which not every MPI takes."""
    try:
        words = iter(shlex.split(text))
    except ValueError as error:
        raise ValueError(f"cannot read the MPI arguments {text!r}: {error}") from None
    kept, exported = [], []
    for word in words:
        if word == "-x":
            exported.append(next(words, ""))
        elif word.lstrip("-") not in _TAGGING or not word.startswith("-"):
            kept.append(word)
    return kept, exported


def exported_variables(exported: Iterable[str], environ: Mapping[str, str]) -> dict[str, str]:
    variables = {}
    for text in exported:
        name, has_value, value = text.partition("=")
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"-x takes VAR or VAR=value, not {text!r}")
        # Horovod's command lines name LD_LIBRARY_PATH whether it is set or not.
        if has_value or name in environ:
            variables[name] = value if has_value else environ[name]
    return variables
