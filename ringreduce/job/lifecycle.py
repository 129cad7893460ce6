"""The public calls that begin, reshape and end the job."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, cast

from ringreduce import _native
from ringreduce.core import notices
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.bootstrap.start import enrol, is_communicator, meet_everyone, rendezvous_of
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import signal
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, checked_ranks, global_process_set
from ringreduce.core.groups.world import is_initialized, place, world
from ringreduce.core.process import ending
from ringreduce.core.process.environment import follow_place, was_launched
from ringreduce.core.process.invitation import is_elastic
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings, read_settings
from ringreduce.core.tensors import devices
from ringreduce.job import children, newcomer
from ringreduce.job.identities import Identities
from ringreduce.job.job import Job

_job: Job | None = None
_last_job_number = 0
_comm_given: Any = None
_outside_jobs = Identities(job_number=0)


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the job. Every rank calls this before anything else; calling it again is harmless.

    Without a launcher the job has one rank, and needs no MPI.

    Under plain `python` it does not load MPI. A program may use mpi4py beside ringreduce, at
    mpi4py's default thread level. Ranks that are left out of `comm` make a job of their own, as
    with `init(comm=[own_rank])`; with MPI, importing `mpi4py.MPI` is enough for them.

    A process that `mpirun` started is an MPI rank, whatever torch's variables say, but a `torchrun`
    that `mpirun` started counts as torchrun. Notices go to the `ringreduce` logger, and to stderr
    while the program has no logging handler.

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
    """Record all operations in a Chrome trace, which rank 0 writes. Every rank calls this.

    Each operation is a `wait` slice, until all ranks have made the call, and then a `transfer`
    slice. `mark_cycles` adds a mark each time a rank announces calls. The file is valid JSON after
    every write, but a crash can lose a rank's last 0.1 s. Once any rank has left, only rank 0 is
    recorded.
    """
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
    notices.configure(settings.log_level)
    if inherited := children.inherited_group(settings):
        global_process_set._group = inherited
        return
    ending.watch_exit(shutdown, _abandon)
    if not is_elastic():
        everyone = meet_everyone("init()", settings, shutdown)
        _begin(_open(lambda: rendezvous_of(comm, everyone), settings))
    elif comm is not None:
        raise ValueError("an elastic job has all the workers that there are. Leave out comm.")
    else:
        enrol(settings).ask_for_job(None)
        open_next_job(settings, None)
    if settings.choose_gpu:
        devices.choose_gpu(place().seat)


def open_next_job(settings: Settings, commit: list[int] | None) -> Job:
    """In an elastic job, wait for the job that this worker has asked for."""
    enrolment = enrol(settings)

    def attempt() -> Job:
        found = enrolment.next_job()
        if isinstance(found, Roster):
            job = _open(lambda: newcomer.rendezvous_for(found), settings)
            newcomer.stand_in_for(found, job.world)
        else:
            job = _open(lambda: found, settings)
            enrolment.when_broken(job.abandon)
        job.identities.carry_on_from(Counter())
        _begin(job)
        return job

    while True:
        try:
            return attempt()
        except RingReduceError as error:
            give_up_job(error)
            enrolment.ask_for_job(commit, error)


def give_up_job(error: BaseException) -> None:
    """Close the job, if there is one, without waiting for the other ranks."""
    if _job is not None:
        _job.abandon(str(error) or type(error).__name__)
        with suppress(RingReduceError):
            shutdown()


def _open(meet: Callable[[], Rendezvous], settings: Settings) -> Job:
    global _job, _last_job_number
    with ending.deadline("init()", settings):
        _job = Job(meet(), settings, _last_job_number)
    _last_job_number = _job.identities.job_number
    return _job


def _begin(job: Job) -> None:
    roster, settings = place(), job.world.settings
    if is_elastic():
        follow_place(roster.rank, roster.size)
    if was_launched():
        children.tell_future_children(roster)
    notices.logger.info(
        "%s is in a job of %d; link: %s; kernels: %s",
        roster.name_self(),
        roster.size,
        job.world.link,
        _native.instruction_set(),
    )
    if job.world.expected:
        return
    # Rank 0's variables decide, since a launcher may not pass them to every host.
    wanted = (settings.timeline, settings.timeline_mark_cycles)
    path, mark_cycles = gather_objects(job.world, wanted, "init")[0]
    if path:
        job.recording.start(path, mark_cycles)


def _abandon() -> str:
    if _job is None:
        return f"process {os.getpid()}"
    _job.abandon("the program has failed")
    return place().name_self()


def _after_fork() -> None:
    global _job
    job, _job = _job, None
    for group in job.groups() if job else ():
        children.disconnect(group)


os.register_at_fork(after_in_child=_after_fork)
