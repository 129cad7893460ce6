"""Batch normalisation over the batches of all ranks."""

from typing import Any

import keras
from keras import ops

from ringreduce.core.ops import Sum
from ringreduce.keras.backends import backend


class SyncBatchNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """In training it uses the statistics of the joined batch, whatever each rank's share. Every
    rank that has not joined must run it. `fused` has no effect."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_jit = backend.compiles_collectives

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        mean, variance = joint_moments(inputs, list(self._reduction_axes), mask)
        return ops.reshape(mean, [-1]), ops.reshape(variance, [-1])


def joint_moments(inputs: Any, axes: list[int], mask: Any) -> tuple[Any, Any]:
    """Reduce sums, to which a joined rank adds zeros. Two rounds avoid cancellation errors."""
    valid = True if mask is None else ops.expand_dims(ops.cast(mask, "bool"), -1)

    def total(values: Any) -> Any:
        return ops.sum(values if mask is None else ops.where(valid, values, 0), axes, keepdims=True)

    own = ops.stack([total(ops.ones_like(inputs)), total(inputs)])
    count, first = ops.unstack(backend.front_end.allreduce(own, op=Sum), 2)
    count = ops.maximum(count, 1)
    mean = first / count
    # The variance's gradient with respect to the mean is zero, so it can be left out.
    squares = total(ops.square(inputs - ops.stop_gradient(mean)))
    return mean, backend.front_end.allreduce(squares, op=Sum) / count


# A saved model names Keras's own layer, but as a custom object, by which `load_model` knows it.
SyncBatchNormalization.__module__ = "keras.layers"
SyncBatchNormalization.__name__ = "BatchNormalization"
