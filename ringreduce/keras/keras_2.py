"""What differs in Keras 2, which is the package tf_keras. It has new and legacy optimizers.

A process can use both versions of Keras, so each object is treated by its own class.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import keras
from keras import ops

from ringreduce.keras.backends import backend
from ringreduce.training.wrapper import Pairs


def is_tf_keras() -> bool:
    """Is `tf.keras` Keras 2? TensorFlow reads the variable in this way."""
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def _classes(*paths: str) -> tuple[type, ...]:
    """No object can be of these classes unless the program has imported the package."""
    package = sys.modules.get("tf_keras")
    return tuple(attrgetter(path)(package) for path in paths) if package else ()


def in_either(path: str) -> tuple[type, ...]:
    """Return the class with that name in Keras 3, and in Keras 2."""
    return attrgetter(path)(keras), *_classes(path)


def loss_scalers() -> tuple[type, ...]:
    return keras.optimizers.LossScaleOptimizer, *_classes("mixed_precision.LossScaleOptimizer")


def owns(optimizer: Any) -> bool:
    return isinstance(optimizer, _classes("optimizers.Optimizer", "optimizers.legacy.Optimizer"))


def weights_of(model: Any, kind: str = "weights") -> list[Any]:
    """Keras 2 raises if a model that is not built is asked for them."""
    is_unbuilt = not getattr(model, "built", True) and isinstance(model, _classes("Model"))
    return [] if model is None or is_unbuilt else list(getattr(model, kind))


def is_legacy(optimizer: Any) -> bool:
    return isinstance(optimizer, _classes("optimizers.legacy.Optimizer"))


def is_built(optimizer: Any) -> bool:
    """A legacy optimizer makes its slots for each variable as it meets it."""
    return bool(optimizer._slots if is_legacy(optimizer) else getattr(optimizer, "_built", False))


def build(optimizer: Any, variables: list[Any]) -> None:
    with backend.making_variables():
        (optimizer._create_all_weights if is_legacy(optimizer) else optimizer.build)(variables)


def trains(optimizer: Any, variable: Any) -> bool:
    known = optimizer._slots if is_legacy(optimizer) else getattr(optimizer, "_index_dict", {})
    return variable._unique_id in known


def state_of(outer: Any, inner: Any) -> list[Any]:
    """Keras 2 does not list the learning rate or a loss scale among an optimizer's variables."""
    with backend.making_variables():
        listed = [inner.iterations, *inner.variables()[1:]]
        if is_legacy(inner):
            inner._create_hypers()
    more = map(inner._hyper.get, sorted(inner._hyper)) if is_legacy(inner) else [inner.lr]
    scale = getattr(outer, "_loss_scale", None)
    more = [*more, getattr(scale, "current_loss_scale", None), getattr(scale, "counter", None)]
    return [*listed, *(each for each in more if hasattr(each, "assign"))]


def state_for(optimizer: Any, variables: Iterable[Any]) -> Iterator[Any]:
    """A new optimizer keeps each kind of state in a list, with an entry for each variable."""
    for key in (each._unique_id for each in variables if trains(optimizer, each)):
        if is_legacy(optimizer):
            yield from optimizer._slots[key].values()
            continue
        for name, held in vars(optimizer).items():
            is_one_kind = name != "_variables" and not name.startswith("_self_")
            if is_one_kind and isinstance(held, list) and len(held) == len(optimizer._index_dict):
                yield held[optimizer._index_dict[key]]


def velocities_of(legacy: Any) -> list[Any]:
    return [slots.get("momentum") for slots in legacy._slots.values()]


def rate_of(optimizer: Any) -> Any:
    if is_legacy(optimizer):
        return optimizer._decayed_lr("float32")
    rate = optimizer._learning_rate
    return rate(optimizer.iterations) if callable(rate) else rate


def skips_overflows(outer: Any) -> bool:
    """A LossScaleOptimizer that is still being made has no scale yet, and most are dynamic."""
    return not isinstance(getattr(outer, "_loss_scale", None), float)


def update(optimizer: Any, pairs: Pairs, may_skip: bool) -> None:
    optimizer.apply_gradients(pairs)
    if may_skip:  # Keras 2 counts a skipped update, which makes every gradient NaN here.
        first = getattr(pairs[0][0], "values", pairs[0][0])
        optimizer.iterations.assign_sub(ops.cast(ops.any(ops.isnan(first)), "int64"))


class EitherCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """It works in Keras 2's `fit` too, which asks these questions."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return self._overrides("on_test_batch_begin", "on_test_batch_end")

    def _implements_predict_batch_hooks(self) -> bool:
        return self._overrides("on_predict_batch_begin", "on_predict_batch_end")

    def _overrides(self, *hooks: str) -> bool:
        return any(getattr(type(self), h) is not getattr(EitherCallback, h) for h in hooks)
