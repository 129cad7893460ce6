"""Allreduce and reducescatter, in all their forms.

Those with `_async` return a handle for `poll` and `synchronize`. Until the operation has ended,
leave its tensors alone.
"""

from collections.abc import Sequence
from typing import Any

from ringreduce._native import Ticket
from ringreduce.core.calls import Kind
from ringreduce.core.compression import Compression, Compressor
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import ASYNC, GROUPED, IN_PLACE, submit

_ALL, _SCATTER = Kind.ALLREDUCE, Kind.REDUCESCATTER
_NONE, _ONE = Compression.none, 1.0


def _reduce(
    kind: Kind,
    mode: int,
    tensors: Any,
    op: ReduceOp,
    name: str | None,
    compression: Compressor,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> Any:
    # The usual call goes straight to the engine: each Python call on the way would add a tenth to
    # the time of a small array.
    group = getattr(process_set, "_group", None) or group_of(process_set)
    if compression is _NONE and prescale is _ONE and postscale is _ONE:
        outcome = group.engine.submit(kind, tensors, mode, name, op, "", group)
        if outcome is not None:
            return outcome if mode & ASYNC or type(outcome) is not Ticket else group.finish(outcome)
    return submit(
        group, kind, tensors, mode, name, Arithmetic(op, compression, prescale, postscale)
    )


def allreduce(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combine `tensor` over all ranks, element by element, and return the result on each.

    An array gives a new array, and a scalar gives a scalar. The average of integers is float64.
    """
    return _reduce(
        _ALL, 0, tensor, op, name, compression, prescale_factor, postscale_factor, process_set
    )


def allreduce_(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `allreduce`, but write the result into `tensor` and return it."""
    # The start of _reduce again, because for the smallest arrays even that one call shows.
    group = getattr(process_set, "_group", None)
    if group and compression is _NONE and prescale_factor is _ONE and postscale_factor is _ONE:
        outcome = group.engine.submit(_ALL, tensor, IN_PLACE, name, op, "", group)
        if outcome is not None:
            return tensor if outcome is tensor else group.finish(outcome)
    return _reduce(
        _ALL,
        IN_PLACE,
        tensor,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def allreduce_async(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start an `allreduce`."""
    return _reduce(
        _ALL, ASYNC, tensor, op, name, compression, prescale_factor, postscale_factor, process_set
    )


def allreduce_async_(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start an `allreduce_`. The result is in `tensor` once `synchronize` has returned."""
    return _reduce(
        _ALL,
        ASYNC | IN_PLACE,
        tensor,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_allreduce(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Reduce several tensors in one transfer, with the results that `allreduce` gives for each."""
    return _reduce(
        _ALL,
        GROUPED,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_allreduce_(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Like `grouped_allreduce`, but write the results into `tensors` and return those."""
    return _reduce(
        _ALL,
        GROUPED | IN_PLACE,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_allreduce_async(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `grouped_allreduce`."""
    return _reduce(
        _ALL,
        GROUPED | ASYNC,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_allreduce_async_(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `grouped_allreduce_`."""
    return _reduce(
        _ALL,
        GROUPED | ASYNC | IN_PLACE,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def reducescatter(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combine `tensor` over all ranks, and return this rank's share of the rows.

    If they do not divide evenly, the first ranks get one more.
    """
    return _reduce(
        _SCATTER, 0, tensor, op, name, compression, prescale_factor, postscale_factor, process_set
    )


def reducescatter_async(
    tensor: Any,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `reducescatter`."""
    return _reduce(
        _SCATTER,
        ASYNC,
        tensor,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_reducescatter(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A `reducescatter` of each tensor, in one transfer."""
    return _reduce(
        _SCATTER,
        GROUPED,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )


def grouped_reducescatter_async(
    tensors: Sequence[Any],
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = _NONE,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Start a `grouped_reducescatter`."""
    return _reduce(
        _SCATTER,
        GROUPED | ASYNC,
        tensors,
        op,
        name,
        compression,
        prescale_factor,
        postscale_factor,
        process_set,
    )
