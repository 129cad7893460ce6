"""A Keras optimizer as the shared training layer sees it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from ringreduce.keras.backends import backend
from ringreduce.training.averager import Options
from ringreduce.training.wrapper import Pairs, Wrapper


class KerasWrapper(Wrapper):
    """An optimizer and a LossScaleOptimizer around it share one. Only the outer call averages."""

    def __init__(
        self, optimizer: Any, options: Options, sparse_as_dense: bool, scale_local: bool
    ) -> None:
        super().__init__(backend, f"keras {type(optimizer).__name__}", options, scale_local)
        self.sparse_as_dense = sparse_as_dense
        self.is_passing_through = False
        self.has_stepped = False  # or has been traced
        self.samples_given: Any = None  # to the apply_gradients that is running
        self.use(optimizer)

    def use(self, optimizer: Any) -> None:
        """Updates are to go through this one."""
        self.optimizer = optimizer
        self.step_variable = innermost(optimizer).variables[0]
        self.averager.expect_loss_scale(innermost(optimizer) is not optimizer)
        self.see_variables()

    def see_variables(self) -> None:
        if self.optimizer.built and not self.variables:
            self.places_of(self.optimizer._trainable_variables)

    @contextmanager
    def passing_through(self) -> Iterator[None]:
        """Within it, the optimizers behave as plain ones."""
        self.is_passing_through = True
        try:
            yield
        finally:
            self.is_passing_through = False

    def plain_method(self, name: str) -> Any:
        return getattr(self.optimizer.__class__, name).__get__(self.optimizer)

    def apply(self, pairs: Pairs) -> None:
        with self.passing_through():
            backend.update(self, pairs)

    def learning_rate(self) -> Any:
        rate = self.rate_as_tensor()
        return None if rate is None else backend.array_of(rate)

    def rate_as_tensor(self) -> Any:
        rate = getattr(self.optimizer, "learning_rate", None)  # a MultiOptimizer has none
        return None if rate is None else keras.ops.convert_to_tensor(rate)

    def shared_state(self) -> list[Any]:
        if self.variables and not self.optimizer.built:
            build(self.optimizer, self.variables)
        return state_without(self.optimizer, self.local.values())


def innermost(optimizer: Any) -> Any:
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales else optimizer


def build(optimizer: Any, variables: Iterable[Any]) -> None:
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(list(variables))
    optimizer.built = True


def state_without(optimizer: Any, local: Iterable[Any]) -> list[Any]:
    """Keras names what an optimizer keeps for a variable after that variable."""
    names = (getattr(variable, "path", None) or variable.name for variable in local)
    prefixes = tuple(f"{name.replace('/', '_').replace(':', '_')}_" for name in names)
    return [variable for variable in optimizer.variables if not variable.name.startswith(prefixes)]
