"""The advice that depends on how the job was started."""

import os
from typing import NamedTuple

from ringreduce.core.process.environment import was_launched_by_mpi
from ringreduce.core.process.invitation import is_from_a_known_launcher


class Advice(NamedTuple):
    network: str
    cores: str
    is_open_to_strangers: bool = False


def _advice() -> Advice:
    if "_RINGREDUCE_REPORT" in os.environ:
        return Advice("ringrun's --network-interface", "Lower -np.")
    if is_from_a_known_launcher() or not was_launched_by_mpi():
        cores = "Start fewer on each host, as with torchrun's --nproc-per-node."
        return Advice("RINGREDUCE_INTERFACE", cores, not os.environ.get("RINGREDUCE_SECRET"))
    pinning = "srun --cpu-bind=none" if "SLURM_STEP_NUM_TASKS" in os.environ else "--bind-to none"
    cores = f"Start fewer, or pass {pinning}."
    return Advice("your MPI's own option, or start with ringrun, which picks one", cores)


ADVICE = _advice()
CHECK_THE_NETWORK = (
    "Let all TCP ports through the firewall between them, or choose another network with "
    f"{ADVICE.network}."
)
