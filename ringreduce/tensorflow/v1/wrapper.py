"""A tf.compat.v1.train.Optimizer as the shared training layer sees it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.tensorflow import bridge
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.wrapper import Pairs, Wrapper


class V1Wrapper(Wrapper):
    def __init__(
        self, optimizer: Any, options: AveragerOptions, scale_local: bool, name: str | None = None
    ) -> None:
        super().__init__(bridge, f"v1 {type(optimizer).__name__}", options, scale_local, name)
        self.optimizer = optimizer
        self.update_name: str | None = None

    def apply(self, pairs: Pairs) -> Any:
        return self.optimizer.apply_gradients(pairs, self.step_variable, self.update_name)

    def rate_as_tensor(self) -> Any:
        rate = self._own_rate()
        return None if rate is None else tf.cast(rate, tf.float32)

    def learning_rate(self) -> Any:
        rate = self._own_rate()
        return None if rate is None or tf.is_symbolic_tensor(rate) else np.asarray(rate)

    def _own_rate(self) -> Any:
        """These optimizers have no public attribute for the learning rate."""
        rate = getattr(self.optimizer, "_learning_rate", getattr(self.optimizer, "_lr", None))
        return rate() if callable(rate) else rate

    def optimizer_state(self, without: Collection[Any]) -> list[Any]:
        with tf.init_scope():
            if self.variables and not self.optimizer.variables():
                self.optimizer._create_slots(self.variables)
            return self._state(without)

    def _state(self, without: Collection[Any]) -> list[Any]:
        names = self.optimizer.get_slot_names()
        slots = {id(self.optimizer.get_slot(v, name)) for v in without for name in names}
        return [variable for variable in self.optimizer.variables() if id(variable) not in slots]
