"""Chooses the rendezvous, and the way in which the process ends, by how it was started."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ringreduce.core.bootstrap.mpi import library
from ringreduce.core.bootstrap.mpi.library import is_communicator as is_communicator
from ringreduce.core.bootstrap.mpi.rendezvous import MpiRendezvous
from ringreduce.core.bootstrap.rendezvous import OneRank, Rendezvous
from ringreduce.core.notices import logger
from ringreduce.core.process import ending, invitation
from ringreduce.core.process.launched import LaunchedPolicy, report_arrival
from ringreduce.core.settings import Settings, read_settings

if TYPE_CHECKING:
    from ringreduce.core.bootstrap.tcp.enrolment import Enrolment

_met_over_tcp: Rendezvous | None = None


def runs_without_mpi() -> bool:
    """Is this one of several ranks that meet over TCP, or a rank of a launcher that has no MPI?"""
    if _met_over_tcp or invitation.is_from_a_known_launcher():
        return True
    return invitation.announces_several_ranks() and not library.has_started_the_job()


def meet_everyone(call: str, settings: Settings, close_job: Callable[[], None]) -> Rendezvous:
    """Return the rendezvous of all ranks that were started, which is never closed.

    `close_job` is called if the program is about to end what the rendezvous runs on.
    """
    if runs_without_mpi():
        return _met_over_tcp or _meet_over_tcp(invitation.read_invitation(), settings)
    with ending.deadline(call, settings):
        world = library.start(close_job) if library.is_wanted() else None
    return OneRank() if world is None else MpiRendezvous(world)


def enrol(settings: Settings) -> "Enrolment":
    """In an elastic job, return this process's line to the coordinator."""
    from ringreduce.core.bootstrap.tcp.enrolment import Enrolment

    if not isinstance(policy := ending.policy, Enrolment):
        ending.set_policy(policy := Enrolment(settings))
    return policy


def meet_through_store(store: Any, rank: int, size: int) -> None:
    """Meet the ranks that share this store of torch's, unless a launcher has its own way."""
    if _met_over_tcp or invitation.is_from_a_known_launcher() or library.has_started_the_job():
        return
    from ringreduce.core.bootstrap.tcp.torch_store import invitation_from

    _meet_over_tcp(invitation_from(store, rank, size), read_settings(os.environ))


def hide_mpi4py() -> None:
    """Make it fail to import in a job without MPI, where it would give a world of one."""
    if _met_over_tcp:
        library.hide()


def has_met_over_tcp() -> bool:
    return _met_over_tcp is not None


def rendezvous_of(chosen: Any, everyone: Rendezvous) -> Rendezvous:
    """`chosen` is None for all ranks, a list of some, or an MPI communicator."""
    if is_communicator(chosen):
        if _met_over_tcp:
            raise ValueError(
                "this job does not run on MPI. Pass a list of ranks as comm, or start the job with "
                "an MPI."
            )
        return MpiRendezvous.copy_of(chosen)
    if chosen and (max(chosen) >= everyone.size or everyone.rank not in chosen):
        raise ValueError(
            f"comm is {chosen}, but must have this rank, {everyone.rank}, and only ranks below "
            f"{everyone.size}. A rank that is left out passes a list of its own."
        )
    return everyone.subgroup(chosen or range(everyone.size))


def _meet_over_tcp(invited: invitation.Invitation, settings: Settings) -> Rendezvous:
    global _met_over_tcp
    if invited.size == 1:
        return OneRank()
    from ringreduce.core.bootstrap.tcp.arrival import Arrival

    report_arrival()
    _met_over_tcp = Arrival(invited, settings).meet_everyone()
    if invited.rank == 0 and library.is_loaded():
        logger.warning(
            "this job does not run on MPI, so mpi4py's COMM_WORLD does not hold its ranks. If the "
            "program relies on that, start it with mpirun, or with ringrun and an MPI."
        )
    ending.set_policy(policy := LaunchedPolicy())
    policy.ranks_met(invited.rank, invited.size)
    return _met_over_tcp
