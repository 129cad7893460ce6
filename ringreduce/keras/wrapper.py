"""A Keras optimizer as the shared training layer sees it."""

import inspect
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from ringreduce.keras import keras_2
from ringreduce.keras.backends import backend
from ringreduce.keras.backends.base import OptimizerAccess
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.wrapper import Pairs, label_of


class KerasWrapper(OptimizerAccess):
    """An optimizer and a LossScaleOptimizer around it share one. Only the outer call averages."""

    def __init__(
        self, optimizer: Any, options: AveragerOptions, sparse_as_dense: bool, scale_local: bool
    ) -> None:
        super().__init__(backend, f"keras {type(optimizer).__name__}", options, scale_local)
        self.sparse_as_dense = sparse_as_dense
        self.is_passing_through = False
        self.has_stepped = False  # Tracing a step counts too.
        self.samples_given: Any = None  # This is the argument of the running apply_gradients.
        self.notices: set[str] = set()  # These warnings have already been given.
        self.use(optimizer)

    def use(self, optimizer: Any) -> None:
        """Send all later updates through `optimizer`."""
        self.optimizer = optimizer
        inner, self.is_keras_2 = innermost(optimizer), keras_2.owns(optimizer)
        with backend.making_variables():
            self.step_variable = inner.iterations if self.is_keras_2 else inner.variables[0]
        self._is_scaled = inner is not optimizer and keras_2.skips_overflows(optimizer)
        self.averager.expect_loss_scale(self._is_scaled)
        self.see_variables()

    def see_variables(self) -> None:
        if not self.is_keras_2 and self.optimizer.built and not self.variables:
            self.places_of(self.optimizer._trainable_variables)

    @contextmanager
    def passing_through(self) -> Iterator[None]:
        self.is_passing_through = True
        try:
            yield
        finally:
            self.is_passing_through = False

    def apply(self, pairs: Pairs) -> None:
        with self.passing_through():
            if self.is_keras_2:
                keras_2.update(self.optimizer, pairs, self._is_scaled)
            else:
                backend.update(self, pairs)

    def learning_rate(self) -> Any:
        rate = self.rate_as_tensor()
        return None if rate is None else backend.array_of(rate)

    def rate_as_tensor(self) -> Any:
        if self.is_keras_2:
            return keras_2.rate_of(innermost(self.optimizer))
        # A MultiOptimizer has no rate, and may have no parts until it is built.
        known = (getattr(each, "learning_rate", None) for each in leaves(self.optimizer))
        rates = [keras.ops.convert_to_tensor(rate) for rate in known if rate is not None]
        if len(rates) < 2:
            return rates[0] if rates else None
        return keras.ops.stack([keras.ops.cast(rate, "float32") for rate in rates])

    def optimizer_state(self, without: Collection[Any]) -> list[Any]:
        if self.variables and not is_built(self.optimizer):
            build(self.optimizer, self.variables)
        return state_without(self.optimizer, without)


def callers(kind: type | tuple[type, ...]) -> Iterator[Any]:
    """Yield the objects of that kind whose methods have led to this call, the nearest first.

    An optimizer or a callback has no other way to learn what Keras has put it into.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(
            frame.f_locals.get("self"), kind
        ):
            yield frame.f_locals["self"]


def parts_of(optimizer: Any) -> list[Any]:
    """Return the optimizer and, for a LossScaleOptimizer or MultiOptimizer, all that it holds."""
    held = [*getattr(optimizer, "optimizers", ()), getattr(optimizer, "inner_optimizer", None)]
    return [optimizer, *(part for each in held if each is not None for part in parts_of(each))]


def leaves(optimizer: Any) -> list[Any]:
    """Return the parts of the optimizer that change variables themselves."""
    return [part for part in parts_of(optimizer) if len(parts_of(part)) == 1]


def innermost(optimizer: Any) -> Any:
    scales = isinstance(optimizer, keras_2.loss_scalers())
    return optimizer.inner_optimizer if scales else optimizer


def is_optimizer(thing: Any) -> bool:
    return isinstance(thing, keras.optimizers.Optimizer) or keras_2.owns(thing)


def is_built(optimizer: Any) -> bool:
    return keras_2.is_built(innermost(optimizer)) if keras_2.owns(optimizer) else optimizer.built


def trained_by(optimizer: Any, weights: Iterable[Any]) -> list[Any]:
    """Keras 2 keeps no list of them, so there it returns only those among `weights`."""
    if keras_2.owns(optimizer):
        return [each for each in weights if keras_2.trains(innermost(optimizer), each)]
    return list(optimizer._trainable_variables)


def build(optimizer: Any, variables: Iterable[Any]) -> None:
    if keras_2.owns(optimizer):
        keras_2.build(innermost(optimizer), list(variables))
        return
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))
    optimizer.built = True


def state_without(optimizer: Any, local: Iterable[Any]) -> list[Any]:
    if keras_2.owns(optimizer):
        left_out = set(map(id, keras_2.state_for(inner := innermost(optimizer), local)))
        return [each for each in keras_2.state_of(optimizer, inner) if id(each) not in left_out]
    own = {backend.key_of(variable) for variable in local}
    theirs = {
        id(state)
        for part in parts_of(optimizer)
        for place, variable in enumerate(part._trainable_variables)
        if backend.key_of(variable) in own
        for state in keras.tree.flatten(list(_state_at(part, place)))
    }
    return [variable for variable in optimizer.variables if id(variable) not in theirs]


def _state_at(optimizer: Any, place: int) -> Iterator[Any]:
    """An optimizer keeps each kind of state in a list beside its variables, or in a dict."""
    variables = optimizer._trainable_variables
    keys = (place, optimizer._var_key(variables[place]), label_of(variables[place]))
    for name, held in vars(optimizer).items():
        if name == "_variables" or name.startswith("_self_"):  # These list all of its state.
            continue
        if isinstance(held, Mapping):
            yield from map(held.get, keys)
        elif isinstance(held, list | tuple) and len(held) == len(variables):
            yield held[place]
