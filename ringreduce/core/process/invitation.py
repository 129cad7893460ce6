"""What a launcher that needs no MPI has told this process: its rank, and where to meet."""

import os
from typing import Any, NamedTuple

from ringreduce.core.errors import RingReduceError
from ringreduce.core.process.slurm import slurm_place

# ringrun sets this to its own address and port, with a space between them.
LAUNCHER_VARIABLE = "_RINGREDUCE_LAUNCHER"
# In an elastic job it also sets this to the worker's number and its slot on the host.
WORKER_VARIABLE = "_RINGREDUCE_WORKER"
TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"
LAUNCHERS_VARIABLES = (LAUNCHER_VARIABLE, TORCHRUN_VARIABLE)
_NEEDED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Invitation(NamedTuple):
    rank: int
    size: int
    host: str
    port: int
    is_on_one_host: bool
    by_ringrun: bool
    store: Any = None  # If this is a store of torch's, rank 0 says there where the meeting is.


def is_from_a_known_launcher() -> bool:
    """These count before MPI's variables, since mpirun or srun may have started the launcher."""
    return any(name in os.environ for name in LAUNCHERS_VARIABLES)


def is_elastic() -> bool:
    return WORKER_VARIABLE in os.environ and TORCHRUN_VARIABLE not in os.environ


def announces_several_ranks() -> bool:
    if "_RINGREDUCE_REPORT" in os.environ:  # ringrun sets torch's variables for other libraries.
        return False
    return _variables().get("WORLD_SIZE", "1") not in ("0", "1")


def read_invitation() -> Invitation:
    if LAUNCHER_VARIABLE in os.environ and TORCHRUN_VARIABLE not in os.environ:
        host, ringruns_port = os.environ[LAUNCHER_VARIABLE].split()
        names = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE")
        rank, size, local_size = (int(os.environ[name]) for name in names)
        return Invitation(rank, size, host, int(ringruns_port), local_size == size, True)
    given = _variables()
    if missing := [name for name in _NEEDED if name not in given]:
        raise RingReduceError(
            f"WORLD_SIZE is {given.get('WORLD_SIZE')}, but this process cannot join the others "
            f"without {' and '.join(missing)}. Set all of {', '.join(_NEEDED)}, or start the job "
            "with ringrun or torchrun. To run alone, unset WORLD_SIZE."
        )
    size = _number(given, "WORLD_SIZE", 1, 1 << 24)
    rank, port = _number(given, "RANK", 0, size - 1), _number(given, "MASTER_PORT", 1, 65535)
    is_on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    return Invitation(rank, size, given["MASTER_ADDR"].strip("[]"), port, is_on_one_host, False)


def _variables() -> dict[str, str]:
    given = {name: text for name in _NEEDED if (text := os.environ.get(name, "").strip())}
    if "MASTER_ADDR" in given and "MASTER_PORT" in given and (place := slurm_place()):
        return {"RANK": str(place[0]), "WORLD_SIZE": str(place[1])} | given
    return given


def _number(given: dict[str, str], name: str, least: int, most: int) -> int:
    if not given[name].isdecimal() or not least <= int(given[name]) <= most:
        raise RingReduceError(
            f"{name} is {given[name]!r}, but must be a whole number from {least} to {most}."
        )
    return int(given[name])
