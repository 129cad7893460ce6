"""What a caller asks of a job, whether by flags or through `ringreduce.run`."""

import math
import re
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ringreduce.core.checks import non_negative, whole_number
from ringreduce.launch.request.hosts import Host

_NAMES = {"least": "min_num_proc", "most": "max_num_proc", "slots_per_host": "slots"}
# We tag the output ourselves, and mpiexec's tags would come without their lines.
_TAGGING = ("tag-output", "timestamp-output", "prepend-rank", "l")


@dataclass(frozen=True)
class ElasticOptions:
    least: int | None = None  # by default, the number of ranks
    most: int | None = None
    discovery_script: str | None = None
    slots_per_host: int | None = None
    timeout: float = 600.0  # This is how long the job waits for enough workers.
    silence: float = 30.0  # A worker that is stopped or unreachable for this long is lost.
    reset_limit: int | None = None
    cooldown: tuple[float, float] | None = None  # Without it, a lost slot is not used again.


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
    elastic: ElasticOptions | None = None

    def tag_of(self, rank: int, ranks: int) -> bytes:
        """Each line of the rank's output starts with this."""
        stamp = time.strftime("%Y-%m-%d %H:%M:%S ") if self.timestamps else ""
        return (stamp + (f"[{rank}]".ljust(len(f"[{ranks - 1}] ")) if self.tags else "")).encode()


def elastic_options(given: Mapping[str, Any], ranks: int | None) -> ElasticOptions | None:
    """`given` has fields of ElasticOptions. Return None if it does not ask for an elastic job."""
    options = ElasticOptions(**{name: value for name, value in given.items() if value is not None})
    for name, least in (("least", 1), ("most", 1), ("slots_per_host", 1), ("reset_limit", 0)):
        if (value := getattr(options, name)) is not None:
            whole_number(value, _NAMES.get(name, name), least)
    non_negative(options.timeout, "elastic_timeout")
    if (options.least, options.most, options.discovery_script) == (None, None, None):
        return None
    least, most = options.least or ranks or 1, options.most or math.inf
    if not least <= (ranks or least) <= most:
        raise ValueError(
            f"--min-np, -np and --max-np must be in that order, but are {least}, {ranks or least} "
            f"and {options.most or 'unlimited'}."
        )
    waits = options.cooldown or (0, 0)
    if not (isinstance(waits, Sequence) and len(waits) == 2 and 0 <= waits[0] <= waits[1]):
        raise ValueError("--blacklist-cooldown-range takes the shortest wait and then the longest.")
    return replace(options, least=least)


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
