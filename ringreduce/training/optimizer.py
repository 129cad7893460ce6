"""What the optimizers of `ringreduce.optim` share."""

import abc
import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from ringreduce.core.checks import non_negative
from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.arrays import Array, working_dtype
from ringreduce.core.tensors.devices import beside, to_host
from ringreduce.training.broadcasts import KeptOnHost
from ringreduce.training.gradients.parameters import Arrays, Parameters
from ringreduce.training.state import seal, unseal
from ringreduce.training.stateful import Part

LearningRate: TypeAlias = float | Callable[[int], float]
# What an optimizer remembers about one parameter.
Slots: TypeAlias = dict[str, Any]


class Optimizer(abc.ABC):
    """It uses only operators and NumPy functions that also work on CuPy arrays."""

    _shards: Any = None  # A DistributedOptimizer sets this for sharded=True.
    _KIND: ClassVar[str]
    _OPTIONS: ClassVar[tuple[str, ...]]
    _SLOTS: ClassVar[frozenset[str]]

    def __init__(self, params: Arrays, lr: LearningRate, weight_decay: float) -> None:
        self.params = params
        self.lr = lr
        self.weight_decay = weight_decay
        self.global_step = 0
        self._slots: dict[Any, Slots] = {}
        Parameters(params)
        self._check_options()

    def step(self, grads: Arrays) -> None:
        """Update the parameters in place. Those with no gradient, or None, are left alone."""
        params = Parameters(self.params)
        matched = params.match(grads)
        lr = self._current_lr()
        for key, param, grad in zip(params.keys, params.arrays, matched, strict=True):
            if grad is None:
                continue
            dtype = working_dtype(param.dtype)
            value = param.astype(dtype, copy=False)
            grad = grad.astype(dtype, copy=False)
            if self.weight_decay:
                grad = grad + float(self.weight_decay) * value
            value -= lr * self._direction(grad, self._slots.setdefault(key, {}))
            if value is not param:
                param[...] = value
        self.global_step += 1
        params.give_back()

    def state_dict(self) -> dict[str, Any]:
        """A copy, in host memory, of the options, buffers and step, but not of an `lr` function."""
        if self._shards:
            return self._state(dict) | {"slots": self._shards.saved_slots()}
        return self._state(_copied)

    def _state(self, convert: Callable[[Slots], Slots]) -> dict[str, Any]:
        options = self._options()
        if callable(self.lr):
            del options["lr"]
        slots = {key: convert(slots) for key, slots in self._slots.items() if slots}
        return seal(self._KIND, self.global_step, options=options, slots=slots)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned, or raise and change nothing."""
        global_step, options, slots = unseal(state, self._KIND, "options", "slots")
        loaded = copy.copy(self)
        for name in ("weight_decay", *self._OPTIONS):
            if name not in options:
                raise ValueError(f"the state has no {name!r}. Pass all that state_dict() returned.")
            setattr(loaded, name, options[name])
        if not callable(self.lr):
            loaded.lr = options.get("lr", self.lr)
        loaded._check_options()
        params = Parameters(self.params)
        arrays = dict(zip(params.keys, params.arrays, strict=True))
        self._check_slots(slots, {key: array.shape for key, array in arrays.items()})
        loaded._slots = {key: _copied(each, arrays[key]) for key, each in slots.items()}
        loaded.global_step = global_step
        vars(self).update(vars(loaded))
        if self._shards:
            self._shards.loaded()

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("lr", "weight_decay", *self._OPTIONS)}

    def _current_lr(self) -> float:
        if not callable(self.lr):
            return non_negative(self.lr, "lr")
        try:
            return non_negative(self.lr(self.global_step), f"lr({self.global_step})")
        except ValueError as error:
            raise ValueError(f"{error}. Make the schedule hold at its last value.") from error

    def _check_options(self) -> None:
        if not callable(self.lr):
            non_negative(self.lr, "lr")
        non_negative(self.weight_decay, "weight_decay")

    def _check_slots(self, slots_by_key: Mapping[Any, Slots], shapes: dict[Any, Any]) -> None:
        advice = "Load it into an optimizer over the same model."
        for key, slots in slots_by_key.items():
            if key not in shapes:
                raise ValueError(f"the state is for a parameter {key!r}, unknown here. {advice}")
            if slots.keys() != self._SLOTS:
                raise ValueError(f"the state of parameter {key!r} must hold {sorted(self._SLOTS)}")
            for slot in slots.values():
                if not isinstance(slot, int) and slot.shape != shapes[key]:
                    raise ValueError(
                        f"the state of parameter {key!r} has shape {slot.shape}, but the parameter "
                        f"has {shapes[key]}. {advice}"
                    )

    @abc.abstractmethod
    def _direction(self, grad: Array, slots: Slots) -> Any:
        """Return what to subtract from the parameter, before scaling by the learning rate."""


class OptimizerPart(KeptOnHost):
    """A snapshot reads the buffers where they are, which saves the copy in `state_dict`."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(lambda: optimizer._state(dict), optimizer.load_state_dict)
        self._portable = Part(optimizer.state_dict, optimizer.load_state_dict)

    def sync(self, group: Group, root_rank: int) -> None:
        self._portable.sync(group, root_rank)


def _copied(slots: Slots, param: Array | None = None) -> Slots:
    """Copy to `param`'s device, or else to the host, so that a checkpoint opens without a GPU."""
    return {
        name: slot if isinstance(slot, int) else beside(to_host(slot).copy(), param)
        for name, slot in slots.items()
    }
