"""A tf.compat.v1.train.Optimizer as the shared training layer sees it."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.ops import Adasum
from ringreduce.tensorflow import bridge
from ringreduce.tensorflow.collectives import grouped_allreduce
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
        update = partial(
            self.optimizer.apply_gradients, pairs, self.step_variable, self.update_name
        )
        return self._combining(update) if self.averager.options.how.op is Adasum else update()

    def _combining(self, update: Callable[[], Any]) -> Any:
        """Make this rank's own update, and then replace it by the Adasum of all ranks' changes."""
        shared = [bridge.plain(each) for each in self.variables if not self.is_local(each)]
        # A read may share the variable's memory, which the update would then change.
        before = [tf.raw_ops.DeepCopy(x=each.read_value()) for each in shared]
        with tf.control_dependencies(before):
            updated = update()
        with tf.control_dependencies([] if updated is None else [updated]):
            after = [each.read_value() for each in shared]
        own = [
            tf.where(tf.equal(new, old), tf.zeros_like(old), new - old)
            for new, old in zip(after, before, strict=True)
        ]
        options = self.averager.options
        changes = grouped_allreduce(
            own, op=Adasum, compression=options.how.compression, process_set=options.process_set
        )
        results = zip(shared, before, changes, strict=True)
        return tf.group([variable.assign(old + change) for variable, old, change in results])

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
