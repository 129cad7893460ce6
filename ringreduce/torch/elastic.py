"""Elastic training for PyTorch, with the names of `horovod.torch.elastic`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ringreduce import elastic
from ringreduce.elastic import HostsUpdatedInterrupt, ObjectState, State, run
from ringreduce.torch import internals
from ringreduce.torch.broadcasts import ValuesWithTensors, parts_of
from ringreduce.training.broadcasts import has_state
from ringreduce.training.stateful import Part

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "run",
    "set_handler_registry",
]


class ElasticSampler(elastic.ElasticSampler, torch.utils.data.Sampler[int]):
    """A sampler for a DataLoader, which must not drop its last batch."""


class StateHandler:
    """Saves, restores and syncs one kind of object for a TorchState, in place of its own way."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement save()")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement restore()")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement sync()")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


_registry: list[tuple[type, type[StateHandler]]] = []


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Return the pairs of a type and its handler's class. Models and optimizers need none."""
    return _registry


def set_handler_registry(registry: Iterable[tuple[type, type[StateHandler]]]) -> None:
    global _registry
    _registry = list(registry)


class TorchState(ObjectState):
    """Holds a model and its optimizer, and any more objects and values under their keywords.

    Parameters, and objects with `state_dict` and `load_state_dict`, are changed in place.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._handlers: dict[str, StateHandler] = {}
        for name, value in list(values.items()):
            if found := next((each for kind, each in _registry if isinstance(value, kind)), None):
                self._handlers[name] = found(values.pop(name))
                vars(self)[name] = self._handlers[name].value
        super().__init__(**values)
        for handler in self._handlers.values():
            handler.save()

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def on_reset(self) -> None:
        """The step that was under way is not completed."""
        for each in self._held():
            if isinstance(each, nn.Module | torch.optim.Optimizer):
                each.zero_grad()
            elif isinstance(each, torch.amp.GradScaler):
                internals.forget_step_of(each)
        super().on_reset()

    def _is_changed_in_place(self, value: Any) -> bool:
        is_trained = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
        return is_trained or has_state(value)

    def _parts_of(self, objects: list[Any]) -> list[Part]:
        # A model's parameters are in its state_dict, so its optimizer need not copy them again.
        covered = {
            id(p) for each in objects if isinstance(each, nn.Module) for p in each.parameters()
        }
        things = ([each] if isinstance(each, Tensor) else each for each in objects)
        return [part for each in things for part in parts_of(each, covered)]

    def _values_part(self, names: list[str]) -> Part:
        plain = super()._values_part(names)
        return ValuesWithTensors(plain.read, plain.write)
