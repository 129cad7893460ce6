"""The public calls that begin, reshape and end the job."""

import os
from collections.abc import Iterable
from typing import Any, cast

from ringreduce import _native
from ringreduce.core import notices
from ringreduce.core.bootstrap.start import is_communicator, meet_everyone, rendezvous_of
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import signal
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, checked_ranks, global_process_set
from ringreduce.core.groups.world import is_initialized, world
from ringreduce.core.process import ending
from ringreduce.core.process.environment import was_launched
from ringreduce.core.settings import Settings, read_settings
from ringreduce.core.tensors import devices
from ringreduce.job import children
from ringreduce.job.identities import Identities
from ringreduce.job.job import Job

_job: Job | None = None
_last_job_number = 0
_comm_given: Any = None
_outside_jobs = Identities(job_number=0)


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job. Every rank calls this before anything else; calling it again is harmless.

    Without a launcher the job has one rank, and needs no MPI.

    Args:
        comm: an mpi4py communicator, or a list of the launcher's ranks, to make the job of.
        process_sets: sets to register, the same on every rank. More can be added at any time.
    """
    global _comm_given
    if comm is not None and not is_communicator(comm):
        comm = checked_ranks(comm, "comm")
    sets = _checked_sets(process_sets)
    if not is_initialized():
        _start(comm, read_settings(os.environ))
        _comm_given = comm
    elif comm is not None and comm != _comm_given and _job is not None:
        raise ValueError(
            "ringreduce is running on other ranks. Call shutdown() before changing comm."
        )
    for process_set in sets if _job is not None else ():
        if process_set.process_set_id is None:
            add_process_set(process_set)


def shutdown() -> None:
    """Leave the job; collectives that need this rank then raise RankLostError. Runs at exit."""
    global _job
    job, _job = _job, None
    if job is not None:
        job.close()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set of ranks and return it. Every rank of the job calls this, member or not."""
    job = current_job()
    with job.world.refusing(Kind.ALLGATHER):
        added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    job.add(added)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undo `add_process_set`, on every rank. False for the global set or an unregistered one."""
    return current_job().remove(process_set)


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record all operations in a Chrome trace, which rank 0 writes. Every rank calls this."""
    current_job().recording.start(file_path, mark_cycles)


def stop_timeline() -> None:
    """End the recording, if there is one. Every rank calls this."""
    current_job().recording.stop()


def current_job() -> Job:
    if _job is None:
        signal(world(), Kind.BARRIER)  # This raises, before init() or in a child process.
    return cast(Job, _job)


def identities() -> Identities:
    """Optimizers can also be made before `init`."""
    return _job.identities if _job else _outside_jobs


def _checked_sets(process_sets: Any) -> list[ProcessSet]:
    if process_sets is None or process_sets == "dynamic":  # Horovod needs this to add sets later.
        return []
    sets = list(process_sets) if isinstance(process_sets, Iterable) else [None]
    if not all(isinstance(each, ProcessSet) for each in sets):
        raise TypeError(f"process_sets must be a list of ProcessSet, not {process_sets!r}")
    return cast(list[ProcessSet], sets)


def _start(comm: Any, settings: Settings) -> None:
    global _job, _last_job_number
    notices.configure(settings.log_level)
    if inherited := children.inherited_group(settings):
        global_process_set._group = inherited
        return
    ending.watch_exit(shutdown, _abandon)
    everyone = meet_everyone("init()", settings, shutdown)
    with ending.deadline("init()", settings):
        _job = job = Job(rendezvous_of(comm, everyone), settings, _last_job_number)
    _last_job_number = job.identities.job_number
    roster = job.world.roster
    if settings.choose_gpu:
        devices.choose_gpu(roster.local_rank)
    if was_launched():
        children.tell_future_children(roster)
    notices.logger.info(
        "%s is in a job of %d; link: %s; kernels: %s",
        roster.name_self(),
        roster.size,
        job.world.link,
        _native.instruction_set(),
    )
    # Rank 0's variables decide, since a launcher may not pass them to every host.
    wanted = (settings.timeline, settings.timeline_mark_cycles)
    path, mark_cycles = gather_objects(job.world, wanted, "init")[0]
    if path:
        job.recording.start(path, mark_cycles)


def _abandon() -> str:
    if _job is None:
        return f"process {os.getpid()}"
    for group in _job.groups():
        group.abandon("the program has failed")
    return _job.world.roster.name_self()


def _after_fork() -> None:
    global _job
    job, _job = _job, None
    for group in job.groups() if job else ():
        children.disconnect(group)


os.register_at_fork(after_in_child=_after_fork)
