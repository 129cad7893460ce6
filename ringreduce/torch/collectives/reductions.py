"""The reductions of horovod.torch, with its signatures.

The blocking forms that return a new tensor are differentiable. Those with `_async` return a handle
for `poll` and `synchronize`; until the operation has ended, leave its tensors alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor

from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.ops import Average, Sum
from ringreduce.core.tensors.compression import Cast, Compressor, checked_compressor
from ringreduce.core.tensors.staging import listed
from ringreduce.horovod_api.options import chosen_op
from ringreduce.torch.collectives import autograd, operations
from ringreduce.torch.collectives.operations import eager
from ringreduce.torch.compression import Compression, array_compressor


def _compressing(
    process_set: ProcessSet,
    kind: Kind,
    tensors: Any,
    mode: int,
    name: str | None,
    compression: Compressor,
    *how: Any,
) -> Any:
    group = group_of(process_set)
    run = autograd.allreduce if kind is Kind.ALLREDUCE else autograd.reducescatter
    # The core scales before it narrows to 16 bits, so a prescale can prevent an overflow.
    if compression is Compression.none or (isinstance(compression, Cast) and how[-2] != 1):
        return run(group, tensors, mode, name, *how, array_compressor(compression))
    with group.refusing(kind, name):
        checked_compressor(compression)
        pairs = list(map(compression.compress, listed(tensors, bool(mode & GROUPED))))
    sums = run(group, [sent for sent, _ in pairs], GROUPED, name, *how)
    results = [
        compression.decompress(s, context) for s, (_, context) in zip(sums, pairs, strict=True)
    ]
    return results if mode & GROUPED else results[0]


def _allreduce_form(mode: int, doc: str) -> Callable[..., Any]:
    """Make an allreduce without autograd. These differ only in mode and first parameter name."""

    def single(
        tensor: Tensor,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        how = op, average, prescale_factor, postscale_factor
        return operations.reduce(group_of(process_set), Kind.ALLREDUCE, tensor, mode, name, *how)

    def grouped(
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        scales = prescale_factor, postscale_factor
        return single(cast(Tensor, tensors), average, name, op, *scales, process_set)

    form: Callable[..., Any] = grouped if mode & GROUPED else single
    suffix = "_async" * bool(mode & ASYNC) + "_" * bool(mode & IN_PLACE)
    form.__name__ = form.__qualname__ = "grouped_" * bool(mode & GROUPED) + "allreduce" + suffix
    form.__doc__ = doc
    return eager(form)


allreduce_ = _allreduce_form(IN_PLACE, "Like `allreduce`, but into `tensor`; return that.")
allreduce_async = _allreduce_form(ASYNC, "Start an `allreduce`.")
allreduce_async_ = _allreduce_form(ASYNC | IN_PLACE, "Start an `allreduce_`.")
grouped_allreduce_ = _allreduce_form(GROUPED | IN_PLACE, "An `allreduce_` of each, fused.")
grouped_allreduce_async = _allreduce_form(GROUPED | ASYNC, "Start a `grouped_allreduce`.")
grouped_allreduce_async_ = _allreduce_form(
    GROUPED | ASYNC | IN_PLACE, "Start a `grouped_allreduce_`."
)


@eager
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Combine `tensor` over all ranks; by default, average it. Integers round toward zero."""
    how = op, average, prescale_factor, postscale_factor
    return _compressing(process_set, Kind.ALLREDUCE, tensor, 0, name, compression, *how)


@eager
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An `allreduce` of each in a list, fused."""
    how = op, average, prescale_factor, postscale_factor
    return _compressing(process_set, Kind.ALLREDUCE, tensors, GROUPED, name, compression, *how)


@eager
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Combine `tensor` over all ranks, and return this rank's share of the rows."""
    how = op, prescale_factor, postscale_factor
    return _compressing(process_set, Kind.REDUCESCATTER, tensor, 0, name, compression, *how)


@eager
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Start a `reducescatter`."""
    how = op, None, prescale_factor, postscale_factor
    return operations.reduce(group_of(process_set), Kind.REDUCESCATTER, tensor, ASYNC, name, *how)


@eager
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """A `reducescatter` of each, fused."""
    how = op, prescale_factor, postscale_factor
    return _compressing(process_set, Kind.REDUCESCATTER, tensors, GROUPED, name, compression, *how)


@eager
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Start a `grouped_reducescatter`."""
    how = op, None, prescale_factor, postscale_factor
    return operations.reduce(
        group_of(process_set), Kind.REDUCESCATTER, tensors, GROUPED | ASYNC, name, *how
    )


@eager
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start averaging or summing a sparse tensor. Call what this returns to get the result."""
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER, name):
        if chosen_op(op) not in (Average, Sum):
            raise ValueError("a sparse tensor takes only the ops Average and Sum")
    handle = operations.start_sparse_sum(group, tensor, name)

    def result() -> Tensor:
        total: Tensor = operations.result_of(handle)[0]
        return total / group.roster.size if op == Average else total

    return result
