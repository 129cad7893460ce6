"""Registers the backend, and makes its process groups out of the job's ranks.

A PyTorch that was built without torch.distributed must still be able to import this.
"""

import multiprocessing
import os
from datetime import timedelta
from typing import Any

import torch.distributed

import ringreduce as rr
from ringreduce.core.bootstrap.start import hide_mpi4py, meet_through_store
from ringreduce.core.bootstrap.tcp.addresses import address_for_others
from ringreduce.core.bootstrap.tcp.switchboard import address_of, listen_at
from ringreduce.core.groups.world import world
from ringreduce.core.notices import logger
from ringreduce.job.lifecycle import current_job
from ringreduce.torch.backend import NAME


def init_process_group(*, timeout: timedelta | None = None) -> None:
    """Join the job, however it was started, and make it torch.distributed's default group.

    In a job without MPI it makes `from mpi4py import MPI` raise `ImportError`, since Lightning
    would otherwise crash there. On a machine with no GPU it sets `ACCELERATE_USE_CPU`.
    `destroy_process_group` leaves the job open, so you can start again with the same ranks.

    - The deadline is `RINGREDUCE_TIMEOUT`, unless a group, `barrier` or `Work.wait` is given a
      `timeout`. Once it has passed, that group cannot be used, and the job fails at exit.
    - Unlike Gloo's, `reduce` leaves the other ranks' tensors alone, and a `recv` must have the
      shape of its `send`. `AVG` of integers, `PREMUL_SUM`, `all_to_all` and an uneven `all_gather`
      work.
    - `reduce` costs as much as `all_reduce`, and the bitwise ops gather every rank's tensor. A rank
      cannot send to itself.
    - A group's futures complete in the order in which you asked for them, and collectives in their
      callbacks pair up in that order. Under a communication hook written in Python, DDP wraps our
      error in one that begins "Unable to cast".
    - On a GPU, `send` and `recv` go through host memory, and gathered or scattered results are
      copied once more.
    - `new_group(backend="gloo")` makes a Gloo group, whose ranks meet in a store of PyTorch's that
      asks for no secret.

    Args:
        timeout: the deadline of the group's calls, in place of RINGREDUCE_TIMEOUT.
    """
    rr.init()
    if rr.size() == 1 and multiprocessing.parent_process():
        logger.warning(
            "this worker of another process is a job of one rank. To join the other workers, call "
            'dist.init_process_group("ringreduce", rank=..., world_size=...) instead.'
        )
    hide_mpi4py()  # Lightning imports it, and would crash on a machine that has no MPI.
    store = _open_store()
    place = {
        "RANK": rr.rank(),
        "WORLD_SIZE": rr.size(),
        "LOCAL_RANK": rr.local_rank(),
        "LOCAL_WORLD_SIZE": rr.local_size(),
        "NODE_RANK": rr.cross_rank(),
        "MASTER_ADDR": store.host,
        "MASTER_PORT": store.port,
    }
    if not torch.accelerator.is_available():
        place["ACCELERATE_USE_CPU"] = "true"
    for name, value in place.items():  # Accelerate and Lightning train alone without these.
        os.environ.setdefault(name, str(value))
    torch.distributed.init_process_group(
        NAME, timeout=timeout, world_size=rr.size(), rank=rr.rank(), store=store
    )


def register() -> None:
    if torch.distributed.is_available():
        devices = ["cpu", "cuda"]
        torch.distributed.Backend.register_backend(NAME, _new_group, True, devices)


def _open_store() -> Any:
    """Only other backends use it, as for a Gloo group. It listens on one interface, not on all."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    store = address = None
    if rr.rank() == 0:
        is_local = not world().roster.spans_hosts
        listener = listen_at(address_for_others(is_local, world().settings.interface))
        address = address_of(listener)
        store = TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    address = rr.broadcast_object(address)
    store = store or TCPStore(*address)
    rr.barrier()  # Rank 0 must not end before the others have connected.
    return store


def _new_group(options: Any, _: object) -> Any:
    """Only the group's members call this."""
    from torch.distributed.constants import default_pg_timeout

    from ringreduce.torch.backend.process_group import ProcessGroup
    from ringreduce.torch.backend.work import with_timeout

    members = list(options.global_ranks_in_group)
    if members:
        _check_place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    else:
        if not rr.is_initialized():
            meet_through_store(options.store, options.group_rank, options.group_size)
            rr.init()
        _check_place(options.group_rank, options.group_size)
    job = current_job()
    group = job.open_private(members or range(rr.size()), "new_group()")
    if options.timeout != default_pg_timeout:
        group.settings = with_timeout(group.settings, options.timeout)
    return ProcessGroup(options.store, job, group)


def _check_place(rank: int, size: int) -> None:
    if not rr.is_initialized():
        raise rr.RingReduceError(
            f'a "{NAME}" group beside another default group needs a job. Start the ranks with a '
            "launcher, and call ringreduce.init() on each first."
        )
    if (rank, size) != (rr.rank(), rr.size()):
        raise rr.RingReduceError(
            f"torch.distributed takes this process for rank {rank} of {size}, but in ringreduce's "
            f"job it is rank {rr.rank()} of {rr.size()}. Use the launcher's rank and world_size, "
            f'or make "{NAME}" the first default group.'
        )
