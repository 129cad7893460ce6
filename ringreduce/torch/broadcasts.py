"""Brings every rank's model and optimizer in line with one rank's."""

import copy
import functools
import gc
import io
import pickle
from collections.abc import Container, Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ringreduce.core.collectives.objects import spread_object
from ringreduce.core.collectives.submit import IN_PLACE, submit_by_device
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.terms import Terms
from ringreduce.torch import bridge
from ringreduce.torch.collectives.operations import eager
from ringreduce.training.broadcasts import (
    StateEntry,
    check_entries,
    check_has_state,
    check_joinable,
    entries_of_root,
    has_state,
)
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.passes.stepper import Stepper
from ringreduce.training.stateful import Part


@eager
def broadcast_parameters(
    params: Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite each rank's tensors with `root_rank`'s. A model's buffers take its shapes too.

    `params` is `model.state_dict()`, or any dict, or tensors or (name, tensor) pairs.

    A module's extra state is left out. Buffers and lazy parameters take the root's shapes.
    """
    if isinstance(params, Mapping):  # Extra state is a copy, so writing to it has no effect.
        params = {k: v for k, v in params.items() if not str(k).endswith("_extra_state")}
    _Tensors(params).sync(group_of(process_set), root_rank)


@eager
def broadcast_optimizer_state(
    optimizer: Any,
    root_rank: int = 0,
    model: nn.Module | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Load `root_rank`'s optimizer state on every rank: the global step, options and buffers.

    `model` is not needed, since no step is taken to create the buffers.
    """
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER):
        check_has_state(optimizer)
    _state_of(optimizer).sync(group, root_rank)
    restart_schedules()


def parts_of(thing: Any, covered: Container[int] = ()) -> list[Part]:
    """An optimizer's state includes its parameters, except those whose ids are `covered`."""
    check_joinable(thing)
    if not has_state(thing):
        return [_Tensors(thing)]
    groups = getattr(thing, "param_groups", None) or ()
    params = [p for each in groups for p in each["params"] if id(p) not in covered]
    return [*[_Tensors(params)] * bool(params), _state_of(thing)]


def _state_of(thing: Any) -> Part:
    """A wrapped optimizer may have only a shard of its state."""
    whole = _StateDict(thing)
    return thing._sharded_part(whole) if hasattr(type(thing), "_sharded_part") else whole


class _HoldsTensors(Part):
    is_loaded_from_host = True  # A GPU seldom has room for a second model.

    def copy_of_leaf(self, leaf: Any, old: Any) -> Any:
        if not isinstance(leaf, Tensor) or is_lazy(leaf) or leaf.layout is not torch.strided:
            return super().copy_of_leaf(leaf, old)
        device = torch.device("cpu") if self.is_loaded_from_host else leaf.device
        form = type(leaf), leaf.shape, leaf.stride(), leaf.dtype, device
        if type(old) is Tensor and form == (Tensor, old.shape, old.stride(), old.dtype, old.device):
            return old.copy_(leaf.detach())
        return leaf.detach().to(device, copy=True)


class _Tensors(_HoldsTensors):
    """Tensors that are overwritten in place."""

    def __init__(self, tensors: Any) -> None:
        super().__init__(lambda: [each.detach() for _, each in _named(tensors)], self._write)
        self._tensors = tensors

    def _write(self, values: list[Tensor]) -> None:
        for tensor, value in zip(self.read(), values, strict=True):
            tensor.copy_(value)

    def restore(self, snapshot: Any) -> None:
        self._write(snapshot)

    def sync(self, group: Group, root_rank: int) -> None:
        with group.refusing(Kind.ALLGATHER):
            named = _named(self._tensors)
            own = [_entry(name, tensor) for name, tensor in named]
        theirs = entries_of_root(group, own, root_rank)
        with group.refusing(Kind.BROADCAST):
            if own != theirs:
                shapes = {entry.name: entry.shape for entry in theirs}
                named = [(name, _fitted(tensor, shapes.get(name))) for name, tensor in named]
                check_entries([_entry(name, tensor) for name, tensor in named], theirs, root_rank)
            made = [(name, tensor) for name, tensor in named if not is_lazy(tensor)]
            tensors = [bridge.checked(each, f"parameter {name!r}", True) for name, each in made]
        _broadcast(group, tensors, root_rank)
        restart_schedules()


class ValuesWithTensors(_HoldsTensors):
    """Any values. The tensors among them stay on their kind of device."""

    is_loaded_from_host = False

    def sync(self, group: Group, root_rank: int) -> None:
        """Tensors are sent apart from the pickle, which would put them on the root's GPU."""
        tensors: list[Tensor] = []
        made = []

        def outline() -> bytes:
            made.append(self.read())
            _Writer(file := io.BytesIO(), tensors).dump(made[0])
            return file.getvalue()

        pickled = spread_object(group, outline, root_rank, "state")
        state = made[0] if made else _Reader(io.BytesIO(pickled), tensors).load()
        _broadcast(group, tensors, root_rank)
        self.write(state)


class _Writer(cloudpickle.Pickler):  # type: ignore[misc]
    """It leaves the tensors out, and adds them to a list."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return None
        self._tensors.append(bridge.checked(value, "a tensor of the state", False))
        # A fused optimizer needs its buffers laid out as the parameters are.
        return value.shape, value.dtype, value.is_cuda, bridge.memory_order(value)


class _Reader(pickle.Unpickler):
    """It makes empty tensors, and adds them to a list."""

    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, description: Any) -> Tensor:
        shape, dtype, is_cuda, order = description
        device = "cuda" if is_cuda else "cpu"
        self._tensors.append(torch.empty_permuted(shape, order, dtype=dtype, device=device))
        return self._tensors[-1]


class _StateDict(ValuesWithTensors):
    def __init__(self, thing: Any) -> None:
        super().__init__(thing.state_dict, functools.partial(_load, thing))
        self._thing = thing
        self.is_loaded_from_host = isinstance(thing, nn.Module | torch.optim.Optimizer)

    def restore(self, snapshot: Any) -> None:
        if isinstance(self._thing, nn.Module):  # It copies tensors into its own.
            state = copy.copy(snapshot)
            state.update((k, copy.deepcopy(v)) for k, v in snapshot.items() if "_extra_state" in k)
            self.write(state)
        else:
            super().restore(snapshot)

    def global_step(self) -> int | None:
        return stepper.global_step if (stepper := self._stepper()) else None

    def is_accumulating(self) -> bool:
        return bool((stepper := self._stepper()) and stepper.tracker.has_unapplied_pass)

    def _stepper(self) -> Stepper | None:
        found = getattr(self._thing, "_stepper", None)
        return found if isinstance(found, Stepper) else None


def _load(thing: Any, state: Any) -> None:
    for name, buffer in thing.named_buffers() if isinstance(thing, nn.Module) else ():
        if name in state and not is_lazy(buffer) and buffer.shape != state[name].shape:
            buffer.data = buffer.new_empty(state[name].shape)
    thing.load_state_dict(state)


def _broadcast(group: Group, tensors: list[Tensor], root_rank: int) -> None:
    with bridge.stream_of(tensors):
        arrays = list(map(bridge.array_of, tensors))
        submit_by_device(group, Kind.BROADCAST, arrays, IN_PLACE, root_rank, Terms("parameters"))


def _named(params: Any) -> list[tuple[str, Any]]:
    if isinstance(params, Mapping):
        return sorted(((str(key), value) for key, value in params.items()), key=lambda p: p[0])
    if isinstance(params, Tensor | nn.Module) or not isinstance(params, Iterable):
        raise ValueError(
            f"invalid params of type {type(params).__name__}. Pass model.state_dict()."
        )
    return [p if isinstance(p, tuple) else (str(index), p) for index, p in enumerate(params)]


def _entry(name: str, tensor: Any) -> StateEntry:
    if not is_lazy(tensor):
        bridge.checked(tensor, f"parameter {name!r}", True)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return StateEntry(name, dtype, None if is_lazy(tensor) else tuple(tensor.shape))


def _fitted(tensor: Any, shape: tuple[int, ...] | None) -> Any:
    """Give a lazy parameter or a buffer the root's shape. Other parameters must match already."""
    if shape is None or (not is_lazy(tensor) and tensor.shape == shape):
        return tensor
    if is_lazy(tensor):
        tensor.materialize(shape)
        return tensor
    # A state_dict() holds only views of the buffers, and nothing leads from it to its model.
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    for buffer in (each for module in modules for each in module.buffers(recurse=False)):
        if bridge.share_memory(buffer, tensor):
            buffer.data = buffer.new_empty(shape)
            return buffer
    return tensor
