"""Runs a collective on torch tensors, with no autograd and none of Horovod's signatures."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import ringreduce as rr
from ringreduce._native import Ticket
from ringreduce.core.collectives import transfers
from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE, JOINABLE, submit
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.compression import Compression, Compressor
from ringreduce.core.tensors.staging import Arithmetic, label_of, listed
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.horovod_api.options import chosen_op
from ringreduce.horovod_api.truncation import Truncation, makes_fractions
from ringreduce.torch import bridge

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """torch.compile breaks its graph at such a function, instead of tracing it."""
    return cast(_Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Handle:
    """What an asynchronous call returns. Programs only pass it on, so it has no public members."""

    def __init__(self, ticket: Ticket, tensors: list[Tensor], finish: Callable[[Any], Any]) -> None:
        self._ticket = ticket
        self._tensors = tensors
        self._finish = finish
        self._result: Any = None


def has_ended(handle: Handle) -> bool:
    return rr.poll(handle._ticket)


def result_of(handle: Handle) -> Any:
    if handle._result is None:
        with bridge.stream_of(handle._tensors):
            handle._result = handle._finish(rr.synchronize(handle._ticket))
    return handle._result


def _checked(tensors: Any, mode: int) -> tuple[list[Tensor], AbstractContextManager[object]]:
    grouped, in_place = bool(mode & GROUPED), bool(mode & IN_PLACE)
    given = [
        bridge.checked(tensor, label_of(index, grouped), in_place)
        for index, tensor in enumerate(listed(tensors, grouped))
    ]
    if len(set(map(bridge.is_cuda, given))) > 1:
        raise MixedDevicesError("Mismatched CPU/GPU tensors in one call. Make one call for each.")
    return given, bridge.stream_of(given)


class MixedDevicesError(rr.RingReduceError, ValueError):
    """A bad argument, which Horovod raises as a RuntimeError."""


def run(
    group: Group,
    kind: Kind,
    tensors: Any,
    mode: int,
    name: str | None = None,
    argument: Any = None,
    terms: Terms = NO_TERMS,
    then: Callable[[list[Tensor]], list[Tensor]] = list,
) -> Any:
    """Do core's `submit` on tensors, with a Handle for a Ticket. `then` converts the results."""
    with group.refusing(kind, name):
        given, stream = _checked(tensors, mode)
        arrays = list(map(bridge.array_of, given))

    def finish(outcome: Any) -> Any:
        arrays = outcome if mode & GROUPED else [outcome]
        results = then(given if mode & IN_PLACE else list(map(bridge.tensor_of, arrays)))
        return results if mode & GROUPED else results[0]

    with stream:
        sent = arrays if mode & GROUPED else arrays[0]
        outcome = submit(group, kind, sent, mode, name, argument, terms)
        return Handle(outcome, given, finish) if mode & ASYNC else finish(outcome)


def reduce(
    group: Group,
    kind: Kind,
    tensors: Any,
    mode: int,
    name: str | None,
    op: Any,
    average: bool | None = None,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Compressor = Compression.none,
) -> Any:
    with group.refusing(kind, name):
        how = Arithmetic(chosen_op(op, average), compression)
        if prescale != 1 or postscale != 1:
            how = Arithmetic(how.op, compression, float(prescale), float(postscale)).checked()
        given = listed(tensors, bool(mode & GROUPED))
        truncates = makes_fractions(how) and any(map(_is_integer, given))
    if truncates:
        return _reduce_truncating(group, kind, tensors, mode, name, how)
    return run(group, kind, tensors, mode, name, how.simplest)


def _reduce_truncating(
    group: Group, kind: Kind, tensors: Any, mode: int, name: str | None, how: Arithmetic
) -> Any:
    with group.refusing(kind, name):
        given, _ = _checked(tensors, mode)
        truncation = Truncation([each.detach() for each in given], how, _scaled)

    def finish(results: list[Tensor]) -> list[Tensor]:
        results = truncation.restored(results)
        if not mode & IN_PLACE:
            return results
        for target, result in zip(given, results, strict=True):
            target.detach().copy_(result)
        return given

    unscaled = Arithmetic(how.op, how.compression).simplest
    sent = truncation.sent if mode & GROUPED else truncation.sent[0]
    return run(group, kind, sent, mode & ~IN_PLACE, name, unscaled, truncation.terms, finish)


def _is_integer(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype is torch.bool:
        return False
    return not tensor.is_floating_point() and not tensor.is_complex()


def _scaled(tensor: Tensor, factor: float, dtype: torch.dtype) -> Tensor:
    if factor != 1:
        tensor = (tensor.double() if _is_integer(tensor) else tensor) * factor
    return tensor.to(dtype)


def alltoall(group: Group, tensor: Any, splits: Any, mode: int, name: str | None) -> Any:
    """The result is always the rows received, and their number from each rank."""
    with group.refusing(Kind.ALLTOALL, name):
        given, stream = _checked(tensor, mode)
        array = bridge.array_of(given[0])
        dtype, device = torch.int32, torch.device("cpu")
        if isinstance(splits, Tensor):
            if not _is_integer(splits):
                raise ValueError(f"splits must hold 32-bit integers, or others, not {splits.dtype}")
            dtype, device, splits = splits.dtype, splits.device, splits.tolist()

    def finish(outcome: Any) -> tuple[Tensor, Tensor]:
        rows, received = outcome
        return bridge.tensor_of(rows), torch.tensor(received, dtype=dtype, device=device)

    with stream:
        outcome = transfers.exchange(group, array, splits, mode, name, with_splits=True)
        return Handle(outcome, given, finish) if mode & ASYNC else finish(outcome)


def start_sparse_sum(group: Group, tensor: Any, name: str | None) -> Handle:
    """Start summing all ranks' sparse `tensor`. The result is a list of one sparse tensor."""
    with group.refusing(Kind.ALLGATHER, name):
        if not isinstance(tensor, Tensor) or not tensor.is_sparse:
            raise TypeError(
                "the tensor must be a sparse COO tensor. For a dense one, use allreduce."
            )
        tensor = tensor.detach().coalesce()
        parts = [tensor.indices().t(), tensor.values()]

    def finish(gathered: Sequence[Tensor]) -> list[Tensor]:
        indices, values = gathered
        return [torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)]

    mode, terms = GROUPED | ASYNC | JOINABLE, Terms(f"sparse, of shape {tuple(tensor.shape)}")
    handle: Handle = run(group, Kind.ALLGATHER, parts, mode, name, None, terms, finish)
    return handle
