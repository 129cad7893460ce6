"""The collectives of horovod.torch that do not reduce, and `poll` and `synchronize`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import ringreduce as rr
from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.torch.collectives import autograd, operations
from ringreduce.torch.collectives.operations import Handle, eager


@eager
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Join all ranks' tensors along the first dimension, in which they may differ."""
    return autograd.allgather(group_of(process_set), tensor, 0, name)


@eager
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Start an `allgather`."""
    return operations.run(group_of(process_set), Kind.ALLGATHER, tensor, ASYNC, name)


@eager
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """An `allgather` of each, in one transfer."""
    return autograd.allgather(group_of(process_set), tensors, GROUPED, name)


@eager
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Start a `grouped_allgather`."""
    return operations.run(group_of(process_set), Kind.ALLGATHER, tensors, GROUPED | ASYNC, name)


@eager
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return a copy of `root_rank`'s tensor."""
    return autograd.broadcast(group_of(process_set), tensor, root_rank, name)


@eager
def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `broadcast`, but into `tensor`; return that."""
    return operations.run(group_of(process_set), Kind.BROADCAST, tensor, IN_PLACE, name, root_rank)


@eager
def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `broadcast`."""
    return operations.run(group_of(process_set), Kind.BROADCAST, tensor, ASYNC, name, root_rank)


@eager
def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `broadcast_`."""
    mode = ASYNC | IN_PLACE
    return operations.run(group_of(process_set), Kind.BROADCAST, tensor, mode, name, root_rank)


@eager
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send each rank its own rows. With `splits`, also return the number received from each."""
    rows, received = autograd.alltoall(group_of(process_set), tensor, splits, name)
    return rows if splits is None else (rows, received)


@eager
def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start an `alltoall`, whose result is always the pair."""
    return operations.alltoall(group_of(process_set), tensor, splits, ASYNC, name)


@eager
def poll(handle: Handle) -> bool:
    """Has the operation ended, so that `synchronize` will not wait?"""
    return operations.has_ended(handle) if isinstance(handle, Handle) else rr.poll(handle)


@eager
def synchronize(handle: Handle) -> Any:
    """Wait for the operation and return its result."""
    return operations.result_of(handle) if isinstance(handle, Handle) else rr.synchronize(handle)


@eager
def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Return once every rank has called this, and what all submitted before it has ended."""
    rr.barrier(process_set=process_set)


@eager
def join(device: int = -1) -> int:
    """Serve the others' allreduces with zeros until every rank has called this; return the last.

    `device` is not needed: this rank serves on its own GPU.
    """
    return rr.join()


@eager
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return `root_rank`'s object."""
    return rr.broadcast_object(obj, root_rank, name=name, process_set=process_set)


@eager
def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return a list of every rank's object."""
    return rr.allgather_object(obj, name=name, process_set=process_set)
