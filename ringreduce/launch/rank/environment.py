"""The variables that a keeper gives its rank: the briefing's, and what only this host can know."""

import os
import socket

from ringreduce.launch.rank.cores import usable_cores
from ringreduce.launch.rank.protocol import Briefing

REPORT_VARIABLE = b"_RINGREDUCE_REPORT"  # core/process/environment.py reads it.

# Scripts read Horovod's variables before init(). Each is taken from Open MPI's or Hydra's.
_PLACE = {
    "HOROVOD_RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK"),
    "HOROVOD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "HOROVOD_LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "HOROVOD_LOCAL_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}


def place_of(given: list[int]) -> dict[str, int]:
    """Return the values for `_PLACE`: those `given`, in its order, or else mpiexec's."""
    found = (next(filter(None, map(os.environ.get, each)), None) for each in _PLACE.values())
    values = zip(_PLACE, given or found, strict=True)
    return {name: int(value or name.endswith("SIZE")) for name, value in values}


def rank_environment(briefing: Briefing, place: dict[str, int]) -> dict[bytes, bytes]:
    cores, neighbours = usable_cores(), place["HOROVOD_LOCAL_SIZE"]
    defaults = {b"OMPI_MCA_mpi_yield_when_idle": b"1"} if neighbours > cores else {}
    for address, variables in briefing.defaults_by_address.items():
        if _is_own(address):
            defaults |= variables
            break
    environment = defaults | briefing.defaults | dict(os.environb) | briefing.variables
    if not environment.get(b"OMP_NUM_THREADS"):  # OpenBLAS, MKL and PyTorch follow it too.
        environment[b"OMP_NUM_THREADS"] = b"%d" % max(1, cores // neighbours)
    # Without WORLD_SIZE beside it, RANK is the program's own variable, as for a LoRA's rank.
    is_free = b"RANK" not in environment or b"WORLD_SIZE" in environment
    # A single rank may start workers itself, which Lightning does only without these.
    if is_free and place["HOROVOD_SIZE"] > 1:
        place = place | as_torch_has_it(*place.values())
    return environment | {name.encode(): b"%d" % value for name, value in place.items()}


def as_torch_has_it(rank: int, size: int, local_rank: int, local_size: int) -> dict[str, int]:
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "NODE_RANK": rank // local_size,  # Lightning reads this, and needs hosts that are alike.
    }


def _is_own(address: str) -> bool:
    # Connecting a datagram socket sends nothing, and picks the address that it would send from.
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        return sock.connect_ex((address, 1)) == 0 and sock.getsockname()[0] == address
