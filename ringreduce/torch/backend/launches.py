"""Hands a plan's tensors to the engine, and puts the results where the caller wants them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.collectives.pairs import submit_for_two
from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE, INTO, delivered, submit
from ringreduce.core.groups.calls import REDUCTIONS, Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.torch import bridge, internals
from ringreduce.torch.backend.plans import Plan
from ringreduce.training.gradients.same_data import same_data

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_PLACE_KINDS = (Kind.ALLREDUCE, Kind.BROADCAST, Kind.BARRIER)


def launch(group: Group, plan: Plan, name: str | None, mode: int) -> Any:
    """Return a Ticket if the mode is ASYNC. Otherwise all is done when this returns."""
    kind, in_place = plan.kind, plan.kind in _IN_PLACE_KINDS
    with bridge.stream_of(plan.inputs):
        with group.refusing(kind, name):
            inputs, conversions = _sendable(plan.inputs, kind not in REDUCTIONS, in_place)
            terms = Terms(plan.purpose, conversions=conversions)
            if plan.places is not None:
                start, deliver = _into_places(group, plan, inputs, name, mode, terms)
            else:
                arrays = list(map(bridge.array_of, inputs))
        if same_data.calls_left and kind in REDUCTIONS and internals.current_task() >= 0:
            grads = [each.contiguous() for each in inputs if each.is_floating_point()]
            same_data.see(group, list(map(bridge.array_of, grads)))
        if plan.places is not None:
            return delivered(group, start(), mode, deliver)
        mode |= GROUPED | IN_PLACE * in_place
        outcome = submit(
            group, kind, arrays, mode, name, plan.argument, terms if any(terms) else NO_TERMS
        )
        if plan.then is None:
            return outcome
        return delivered(group, outcome, mode, lambda new: _finish(plan, [] if in_place else new))


def launch_for_two(group: Group, kind: Kind, tensor: Tensor, peer: int, tag: int) -> Any:
    given: Any = None  # The core refuses this, in a way that tells the other rank.
    try:
        (given,), conversions = _sendable([tensor], True, kind is Kind.RECV)
    except (TypeError, ValueError):
        with suppress(TypeError):
            submit_for_two(group, kind, given, peer, tag, ASYNC)
        raise
    with bridge.stream_of([given]):
        return submit_for_two(group, kind, bridge.array_of(given), peer, tag, ASYNC, conversions)


def _sendable(tensors: list[Tensor], only_moves: bool, in_place: bool) -> tuple[list[Tensor], str]:
    """A type that NumPy lacks, such as float8, can still be moved, as integers."""
    checked, conversions = [], ""
    for tensor in tensors:
        if only_moves and not _is_known(tensor.dtype):
            conversions += f"converted from {tensor.dtype} "
            tensor = tensor.detach().view(_SAME_WIDTH[tensor.element_size()])
        checked.append(bridge.checked(tensor, "the tensor", in_place))
    return checked, conversions.strip()


def _is_known(dtype: torch.dtype) -> bool:
    try:
        return bridge.numpy_dtype(dtype) is not None
    except (TypeError, ImportError):
        return False


def _into_places(
    group: Group, plan: Plan, inputs: list[Tensor], name: str | None, mode: int, terms: Terms
) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Return the call that submits the plan, and the one that delivers its result."""
    kind, places = plan.kind, [_sendable(each, True, True)[0] for each in plan.places or ()]
    if len({bridge.is_cuda(t) for t in (*inputs, *(t for each in places for t in each))}) > 1:
        raise ValueError("the inputs and outputs must be all on the CPU, or all on a GPU")
    if inputs and bridge.is_cuda(inputs[0]):
        return _on_gpu(group, plan, inputs, places, name, mode, terms)
    rank = group.roster.rank
    sources = [_apart(each, own, kind, rank) for each, own in zip(inputs, places, strict=True)]
    # The engine writes only to memory without gaps, so any other tensor is filled from a copy.
    direct = [[t if t.is_contiguous() else t.new_empty(t.shape) for t in each] for each in places]
    arrays = _arrays(sources), list(map(_arrays, direct))

    def deliver(_: object) -> bool:
        for wanted, written in zip(places, direct, strict=True):
            for place, copy in zip(wanted, written, strict=True):
                if copy is not place:
                    place.data.copy_(copy)
        return _finish(plan, [])

    flags = mode | GROUPED | INTO
    return lambda: group.engine.submit(
        kind, arrays, flags, name, plan.argument, terms, group
    ), deliver


def _on_gpu(
    group: Group,
    plan: Plan,
    inputs: list[Tensor],
    places: list[list[Tensor]],
    name: str | None,
    mode: int,
    terms: Terms,
) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The GPU path makes its own results, which are then copied on the caller's stream."""
    kind, arrays = plan.kind, list(map(bridge.array_of, inputs))

    def start() -> Any:
        if kind is not Kind.ALLTOALL:
            return submit(group, kind, arrays, mode | GROUPED, name, plan.argument, terms)
        with group.refusing(kind, name):
            call = group.gpu.prepare(group, kind, arrays[0], arrays[0], mode, plan.argument)
        return call.submit(name, terms)

    def deliver(results: list[Array]) -> bool:
        for own, result in zip(places, results, strict=False):  # An alltoall also gives offsets.
            parts = bridge.tensor_of(result).view(-1).split_with_sizes([t.numel() for t in own])
            for place, part in zip(own, parts, strict=True):
                place.data.copy_(part.view(place.shape))
        return _finish(plan, [])

    return start, deliver


def _finish(plan: Plan, results: list[Array]) -> bool:
    if plan.then:
        # Another thread may get here, outside the caller's inference mode.
        is_inference = any(map(Tensor.is_inference, (*plan.inputs, *plan.outputs)))
        with torch.inference_mode(is_inference), torch.no_grad():
            plan.then(list(map(bridge.tensor_of, results)))
    return True


def _arrays(tensors: list[Tensor]) -> list[Array]:
    return list(map(bridge.host_array_of, tensors))


def _apart(tensor: Tensor, places: list[Tensor], kind: Kind, rank: int) -> Tensor:
    """Return the input without gaps, and copied if results could overwrite it too early.

    It may be this rank's own part of an allgather's output, as under FSDP, or the reverse.
    """
    tensor = tensor.contiguous()
    start, size = tensor.data_ptr(), tensor.nbytes
    for source, place in enumerate(places):
        offset, room = start - place.data_ptr(), place.nbytes
        if kind is Kind.ALLGATHER:
            is_own = offset == rank * size if len(places) == 1 else (source, offset) == (rank, 0)
        else:
            is_own = kind is Kind.REDUCESCATTER and offset == -rank * room
        if -size < offset < room and not is_own:
            return tensor.clone()
    return tensor
