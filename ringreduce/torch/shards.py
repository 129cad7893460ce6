"""Shards a torch optimizer, which in each step sees this rank's pieces as its parameters."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from ringreduce.core.groups.process_sets import ProcessSet
from ringreduce.torch import bridge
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
        self._extents: dict[int, Extent] = {}  # by id. A later change of layout must not move one.
        super().__init__(process_set)

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def extents(self) -> list[list[Extent]]:
        groups = self._optimizer.param_groups
        return [list(map(self._extent_of, group["params"])) for group in groups]

    def _extent_of(self, param: Tensor) -> Extent:
        extent = Extent(param.numel(), self._may_split and param.is_contiguous())
        if self.is_whole:
            self._extents[id(param)] = extent
        return self._extents.setdefault(id(param), extent)

    def shapes(self) -> list[tuple[int, ...]]:
        return [() if torch.nn.parameter.is_lazy(p) else tuple(p.shape) for p in self._params()]

    def read(self) -> SlotsByPlace:
        found = self._optimizer.state_dict()["state"].items()
        return {
            place: {n: _as_array(v) for n, v in slots.items()} for place, slots in found if slots
        }

    def write(self, slots: SlotsByPlace) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        # It puts each tensor on the right device, but also replaces the groups, which others hold.
        optimizer.load_state_dict(optimizer.state_dict() | {"state": as_tensors(slots)})
        optimizer.param_groups = groups

    @eager
    def step(self, update: Callable[[], Any]) -> None:
        optimizer, pieces = self._optimizer, iter(self.own_pieces())
        groups, state = optimizer.param_groups, optimizer.state
        whole, own = [group["params"] for group in groups], dict[Tensor, Tensor]()
        try:
            for group in groups:
                cut = {p: _piece_of(p, next(pieces)) for p in group["params"]}
                group["params"] = [piece for piece in cut.values() if piece is not None]
                own |= {param: piece for param, piece in cut.items() if piece is not None}
            optimizer.state = defaultdict(dict, {piece: state[p] for p, piece in own.items()})
            update()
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


def as_tensors(slots: SlotsByPlace) -> dict[int, dict[str, Any]]:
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
