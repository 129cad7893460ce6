"""Chooses the rendezvous, and the way in which the process ends, by how it was started."""

from collections.abc import Callable
from typing import Any

from ringreduce.core.bootstrap.mpi import library
from ringreduce.core.bootstrap.mpi.library import is_communicator as is_communicator
from ringreduce.core.bootstrap.mpi.rendezvous import MpiRendezvous
from ringreduce.core.bootstrap.rendezvous import OneRank, Rendezvous


def open_rendezvous(chosen: Any, close_job: Callable[[], None]) -> Rendezvous:
    """Meet the `chosen` ranks: None for all that were started, a list, or an MPI communicator.

    `close_job` is called if the program is about to end what the rendezvous runs on.
    """
    world = library.start(close_job) if library.is_wanted() else None
    if is_communicator(chosen):
        return MpiRendezvous.copy_of(chosen)
    everyone = OneRank() if world is None else MpiRendezvous(world)
    if chosen and (max(chosen) >= everyone.size or everyone.rank not in chosen):
        raise ValueError(
            f"comm is {chosen}, but must have this rank, {everyone.rank}, and only ranks below "
            f"{everyone.size}. Ranks that are left out do not call init()."
        )
    return everyone.subgroup(chosen or range(everyone.size))
