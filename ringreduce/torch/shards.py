"""Shards a torch optimizer, which in each step sees this rank's pieces as its parameters."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim
from torch.nn.parameter import is_lazy

from ringreduce.core.groups.process_sets import ProcessSet
from ringreduce.torch import bridge, internals
from ringreduce.torch.collectives.operations import eager
from ringreduce.training.shards.division import Extent
from ringreduce.training.shards.shards import Shards, SlotsByPlace

# These treat each element by itself, so a parameter can be split anywhere.
_BY_ELEMENT = "SGD Adam AdamW Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD"
_BY_TENSOR = "Adafactor Muon SparseAdam"


class TorchShards(Shards):
    def __init__(self, optimizer: Any, process_set: ProcessSet) -> None:
        self._optimizer, self._may_split = optimizer, _steps_as(optimizer, _BY_ELEMENT)
        if not self._may_split and not _steps_as(optimizer, _BY_TENSOR):
            raise TypeError(
                f"{type(optimizer).__name__} cannot be sharded, since one parameter's update may "
                "depend on the others. Leave out sharded=True, or use one of "
                f"{', '.join(f'{_BY_ELEMENT} {_BY_TENSOR}'.split())}."
            )
        self._layout: list[list[tuple[int, Extent]]] = []  # Each parameter has its id.
        self._is_own_call = False
        super().__init__(process_set)
        # The program may save or load through the optimizer that it has wrapped.
        optimizer.register_state_dict_post_hook(self._on_save)
        optimizer.register_load_state_dict_post_hook(self._on_load)

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def extents(self) -> list[list[Extent]]:
        layout = [list(map(self._entry_of, g["params"])) for g in self._optimizer.param_groups]
        if layout != self._layout:
            self._check_change(layout)
            self._layout = layout
        return [[extent for _, extent in group] for group in layout]

    def _entry_of(self, param: Tensor) -> tuple[int, Extent]:
        size = 0 if is_lazy(param) else param.numel()
        return id(param), Extent(size, self._may_split and size > 0 and param.is_contiguous())

    def _check_change(self, layout: list[list[tuple[int, Extent]]]) -> None:
        if not self.is_whole and layout[: len(self._layout)] != self._layout:
            raise ValueError(
                "a sharded optimizer's parameters have changed since its first step, or their "
                "sizes or memory formats have. Use add_param_group, or before the change call "
                "optimizer.load_state_dict(optimizer.consolidate_state_dict()) on every rank."
            )
        starts = [p.data_ptr() for p in self._params() if not is_lazy(p) and p.numel()]
        if len(set(starts)) < len(starts):
            raise ValueError(
                "two of a sharded optimizer's parameters share their memory. To tie weights, use "
                "one Parameter in both places."
            )

    def shapes(self) -> list[tuple[int, ...]]:
        return [() if is_lazy(param) else tuple(param.shape) for param in self._params()]

    def state_with(self, slots: SlotsByPlace | None) -> dict[str, Any]:
        """Return the optimizer's `state_dict` with these slots, or else with this rank's own."""
        with self._as_own_call():
            state: dict[str, Any] = self._optimizer.state_dict()
        return state if slots is None else state | {"state": _as_tensors(slots)}

    def read(self) -> SlotsByPlace:
        found = self.state_with(None)["state"].items()
        return {
            place: {n: _as_array(v) for n, v in slots.items()} for place, slots in found if slots
        }

    def write(self, slots: SlotsByPlace) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        given, params = self.state_with(slots), self._params()
        with self._as_own_call():
            optimizer.load_state_dict(given)
        # That has put each tensor on the right device. It has also replaced the groups, which
        # others hold, and rounded counts such as NAdam's to the parameter's dtype.
        optimizer.param_groups = groups
        for place, each in given["state"].items():
            loaded = optimizer.state[params[place]]
            for name, value in each.items():
                if isinstance(value, Tensor) and value.dtype != loaded[name].dtype:
                    loaded[name] = value.to(loaded[name].device)

    @eager
    def step(self, **options: Any) -> None:
        """The optimizer's hooks run around all of it, and so see the whole parameters."""
        setattr(self._optimizer, internals.WAS_STEPPED, True)
        optim.Optimizer.profile_hook_step(self._step_pieces)(self._optimizer, **options)

    def _step_pieces(self, optimizer: Any, **options: Any) -> None:
        pieces = iter(self.own_pieces())
        groups, state = optimizer.param_groups, optimizer.state
        whole, own = [group["params"] for group in groups], dict[Tensor, Tensor]()
        try:
            for group in groups:
                cut = {p: _piece_of(p, next(pieces)) for p in group["params"]}
                group["params"] = [piece for piece in cut.values() if piece is not None]
                own |= {param: piece for param, piece in cut.items() if piece is not None}
            optimizer.state = defaultdict(dict, {piece: state[p] for p, piece in own.items()})
            type(optimizer).step.__wrapped__(optimizer, **options)  # This leaves out the hooks.
        finally:
            optimizer.state = state
            for group, params in zip(groups, whole, strict=True):
                group["params"] = params
        changed = {n: p.detach() for n, p in enumerate(self._params()) if p.grad is not None}
        plain = {place: param.contiguous() for place, param in changed.items()}
        with bridge.stream_of(list(plain.values())):
            self.spread({place: bridge.array_of(each) for place, each in plain.items()})
        for place, param in changed.items():
            if param is not plain[place]:
                param.copy_(plain[place])
        torch.autograd.graph.increment_version(changed.values())

    @contextmanager
    def _as_own_call(self) -> Iterator[None]:
        self._is_own_call = True
        try:
            yield
        finally:
            self._is_own_call = False

    def _on_save(self, _: object, state: dict[str, Any]) -> None:
        if not self._is_own_call and not self.is_whole:
            state["state"] = _as_tensors(self.saved())

    def _on_load(self, _: object) -> None:
        if not self._is_own_call:
            self.loaded()


def _as_tensors(slots: SlotsByPlace) -> dict[int, dict[str, Any]]:
    return {
        place: {n: bridge.tensor_of(v) if isinstance(v, np.ndarray) else v for n, v in each.items()}
        for place, each in slots.items()
    }


def _as_array(value: Any) -> Any:
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided
    return bridge.host_array_of(value.detach().cpu()) if is_plain else value


def _piece_of(param: Tensor, piece: slice | None) -> Tensor | None:
    if piece is None or param.grad is None:
        return None
    if piece.stop is None:
        return param
    own = param.detach().view(-1)[piece]
    own.grad = param.grad.to_dense().reshape(-1)[piece]
    return own


def _steps_as(optimizer: Any, names: str) -> bool:
    """A subclass counts unless it has a `step` of its own."""
    known = (getattr(optim, name) for name in names.split() if hasattr(optim, name))
    return inspect.unwrap(type(optimizer).step) in [inspect.unwrap(each.step) for each in known]
