"""A tf.compat.v1.train.Optimizer as the shared training layer sees it."""

from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.tensorflow import bridge
from ringreduce.training.averager import Options
from ringreduce.training.wrapper import Pairs, Wrapper


class V1Wrapper(Wrapper):
    def __init__(
        self, optimizer: Any, options: Options, scale_local: bool, name: str | None = None
    ) -> None:
        super().__init__(bridge, f"v1 {type(optimizer).__name__}", options, scale_local, name)
        self.optimizer = optimizer
        self.update_name: str | None = None

    def apply(self, pairs: Pairs) -> Any:
        return self.optimizer.apply_gradients(pairs, self.step_variable, self.update_name)

    def own_learning_rate(self) -> Any:
        """These optimizers have no public one."""
        rate = getattr(self.optimizer, "_learning_rate", getattr(self.optimizer, "_lr", None))
        return rate() if callable(rate) else rate

    def learning_rate(self) -> Any:
        rate = self.own_learning_rate()
        return None if rate is None or tf.is_symbolic_tensor(rate) else np.asarray(rate)

    def shared_state(self) -> list[Any]:
        if self.variables and not self.optimizer.variables():
            self.optimizer._create_slots(self.variables)
        return self._without_local(self.optimizer.variables())

    def _without_local(self, state: list[Any]) -> list[Any]:
        names = self.optimizer.get_slot_names()
        slots = {
            id(self.optimizer.get_slot(v, name)) for v in self.local.values() for name in names
        }
        return [variable for variable in state if id(variable) not in slots]
