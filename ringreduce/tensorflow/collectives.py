"""The collectives, with Horovod's signatures. A tensor stays on its device, so the `device_`
arguments only choose where the operation is placed."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.ops import Average
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.horovod_api.options import chosen_op
from ringreduce.tensorflow import operations
from ringreduce.tensorflow.compression import Compression, array_compressor
from ringreduce.tensorflow.graph import unconverted
from ringreduce.tensorflow.operations import GraphCall


def placed_on(device: str) -> AbstractContextManager[object]:
    return tf.device(device) if device else nullcontext()


def _arithmetic(
    call: GraphCall, kind: Kind, op: Any, average: bool | None, compression: Any, *scales: float
) -> Arithmetic:
    with call.checking(kind):
        return Arithmetic(chosen_op(op, average), array_compressor(compression), *scales).checked()


@unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Combine a tensor or IndexedSlices over all ranks, by default into their average."""
    device = device_sparse if isinstance(tensor, tf.IndexedSlices) else device_dense
    options = (compression, op, prescale_factor, postscale_factor, process_set, ignore_name_scope)
    return grouped_allreduce([tensor], average, device, device, *options, name)[0]


@unconverted
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """An `allreduce` of each tensor, in one transfer."""
    call = GraphCall(process_set, name, ignore_name_scope)
    scales = (prescale_factor, postscale_factor)
    how = _arithmetic(call, Kind.ALLREDUCE, op, average, compression, *scales)
    with placed_on(device_dense):
        return operations.allreduce(call, list(tensors), how)


@unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """Combine a tensor over all ranks, and return this rank's share of its rows."""
    call = GraphCall(process_set, name, ignore_name_scope)
    scales = (prescale_factor, postscale_factor)
    how = _arithmetic(call, Kind.REDUCESCATTER, op, None, compression, *scales)
    with placed_on(device_dense):
        return call.reduce(Kind.REDUCESCATTER, [tensor], how)[0]


@unconverted
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[tf.Tensor]:
    """A `reducescatter` of each tensor, in one transfer."""
    call, scales = GraphCall(process_set), (prescale_factor, postscale_factor)
    how = _arithmetic(call, Kind.REDUCESCATTER, op, None, compression, *scales)
    with placed_on(device_dense):
        return call.reduce(Kind.REDUCESCATTER, tensors, how)


@unconverted
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Join all ranks' tensors along the first dimension, in which they may differ."""
    return GraphCall(process_set, name, ignore_name_scope).allgather([tensor])[0]


@unconverted
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """An `allgather` of each tensor, in one transfer."""
    return GraphCall(process_set, name, ignore_name_scope).allgather(tensors)


@unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Return `root_rank`'s tensor. All ranks pass the same shape and dtype."""
    return GraphCall(process_set, name, ignore_name_scope).broadcast([tensor], root_rank)[0]


@unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send each rank its own rows, and return those received. With `splits`, the number of rows
    for each rank, the result is a pair that ends with the number received from each."""
    rows, counts = GraphCall(process_set, name, ignore_name_scope).alltoall(tensor, splits)
    return rows if splits is None else (rows, counts)
