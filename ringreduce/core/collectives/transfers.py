"""The collectives that move arrays without combining them, and the barrier.

Those with `_async` return a handle for `poll` and `synchronize`. Until the operation has ended,
leave its tensors alone.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ringreduce.core.checks import whole_number
from ringreduce.core.collectives.submit import (
    ASYNC,
    GROUPED,
    IN_PLACE,
    check_has_rows,
    delivered,
    signal,
    submit,
    with_shortcut,
)
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.tensors.arrays import Array, converted, native_order, view_of
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.core.terms import NO_TERMS


@with_shortcut(Kind.BROADCAST, 0)
def broadcast(
    tensor: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return a copy of `root_rank`'s tensor. All ranks pass the same shape and dtype.

    `root_rank` is a rank of the job, whatever the process set.
    """
    return submit(group_of(process_set), Kind.BROADCAST, tensor, 0, name, root_rank)


@with_shortcut(Kind.BROADCAST, IN_PLACE)
def broadcast_(
    tensor: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `broadcast`, but write the result into `tensor` and return it."""
    return submit(group_of(process_set), Kind.BROADCAST, tensor, IN_PLACE, name, root_rank)


def broadcast_async(
    tensor: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `broadcast`."""
    return submit(group_of(process_set), Kind.BROADCAST, tensor, ASYNC, name, root_rank)


def broadcast_async_(
    tensor: Any,
    root_rank: int,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `broadcast_`. The result is in `tensor` once `synchronize` has returned."""
    return submit(group_of(process_set), Kind.BROADCAST, tensor, ASYNC | IN_PLACE, name, root_rank)


@with_shortcut(Kind.ALLGATHER, 0)
def allgather(
    tensor: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Join all ranks' tensors along the first dimension, in which they may differ, in rank order.

    A scalar counts as one row.
    """
    return submit(group_of(process_set), Kind.ALLGATHER, tensor, 0, name)


def allgather_async(
    tensor: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Start an `allgather`."""
    return submit(group_of(process_set), Kind.ALLGATHER, tensor, ASYNC, name)


def grouped_allgather(
    tensors: Sequence[Any], *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """An `allgather` of each tensor, in one transfer."""
    return submit(group_of(process_set), Kind.ALLGATHER, tensors, GROUPED, name)


def grouped_allgather_async(
    tensors: Sequence[Any], *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Start a `grouped_allgather`."""
    return submit(group_of(process_set), Kind.ALLGATHER, tensors, GROUPED | ASYNC, name)


@with_shortcut(Kind.ALLTOALL, 0)
def alltoall(
    tensor: Any,
    splits: Iterable[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send each rank its own rows of `tensor`, and return those received, in rank order.

    `splits` gives the number of rows for each rank; with it, the result is a pair that ends with
    the number received from each. Without, the rows are divided evenly.
    """
    return exchange(group_of(process_set), tensor, splits, 0, name, splits is not None)


def alltoall_async(
    tensor: Any,
    splits: Iterable[int] | None = None,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start an `alltoall`."""
    return exchange(group_of(process_set), tensor, splits, ASYNC, name, splits is not None)


def barrier(*, process_set: ProcessSet = global_process_set) -> None:
    """Return once every rank has called this, and what all submitted before it has ended."""
    group = group_of(process_set)
    signal(group, Kind.BARRIER)
    group.gpu.wait_for_matched(group)
    group.engine.free_finished_names()


def exchange(
    group: Group,
    tensor: Any,
    splits: Iterable[int] | None,
    mode: int,
    name: str | None,
    with_splits: bool,
) -> Any:
    size, deliver = group.roster.size, _rows_and_splits if with_splits else _rows_alone
    if splits is None and type(tensor) is np.ndarray and tensor.ndim and len(tensor) % size == 0:
        even = [len(tensor) // size] * size
        outcome = group.engine.submit(Kind.ALLTOALL, tensor, mode, name, even, (), group)
        if outcome is not None:
            return delivered(group, outcome, mode, deliver)

    with group.refusing(Kind.ALLTOALL, name):
        array = view_of(tensor, "the tensor", in_place=False)
        rows = _rows_for_each_rank(array, splits, size)
        if on_gpu := is_on_gpu(tensor):
            call = group.gpu.prepare(group, Kind.ALLTOALL, tensor, tensor, mode, rows)
        else:
            array = converted(array, native_order(array.dtype))
    if on_gpu:
        outcome = call.submit(name, NO_TERMS)
    else:
        outcome = group.engine.submit(Kind.ALLTOALL, array, mode, name, rows, (), group)
    return delivered(group, outcome, mode, deliver)


def _rows_alone(result: tuple[Array, list[int]]) -> Array:
    return result[0]


def _rows_and_splits(result: tuple[Array, list[int]]) -> tuple[Array, Array]:
    received, offsets = result
    return received, np.diff(offsets)


def _rows_for_each_rank(array: Array, splits: Iterable[int] | None, size: int) -> list[int]:
    check_has_rows(Kind.ALLTOALL, [array.shape])
    if splits is None:
        if len(array) % size:
            raise ValueError(
                f"the tensor's {len(array)} rows are not an even multiple of the {size} ranks. "
                "Pass splits."
            )
        return [len(array) // size] * size
    if is_on_gpu(splits):
        splits = view_of(splits, "splits", in_place=False).tolist()
    if not isinstance(splits, Iterable):
        raise TypeError(
            f"splits must be a list with a number of rows for each rank, not {splits!r}"
        )
    rows = [whole_number(split, "each of splits") for split in splits]
    if len(rows) != size:
        raise ValueError(f"splits has {len(rows)} entries, but needs one for each of {size} ranks")
    if sum(rows) != len(array):
        raise ValueError(f"Sum of splits is {sum(rows)}, but the tensor has {len(array)} rows")
    return rows
