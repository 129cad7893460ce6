"""The names that must be of one version of Keras, for when `tf.keras` is Keras 2."""

import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
import tf_keras

from ringreduce.core.tensors.compression import Compression
from ringreduce.keras.optimizer import DistributedOptimizer
from ringreduce.keras.sync_batch_norm import joint_moments


class SyncBatchNormalization(tf_keras.layers.BatchNormalization):  # type: ignore[misc]
    """In training it uses the statistics of the joined batch, whatever each rank's share."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        super().__init__(fused=False, **kwargs)

    def _moments(
        self, inputs: Any, reduction_axes: list[int], keep_dims: bool, mask: Any = None
    ) -> list[Any]:
        moments = joint_moments(inputs, reduction_axes, mask)
        return [each if keep_dims else tf.squeeze(each, reduction_axes) for each in moments]


class BestModelCheckpoint(tf_keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A ModelCheckpoint that keeps only the best model. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__("", monitor, verbose, True, save_weights_only, mode, save_freq)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.filepath:  # type: ignore[has-type]
            raise ValueError("BestModelCheckpoint has nowhere to save to. Set its filepath.")
        self.filepath = str(self.filepath)  # type: ignore[has-type]
        super().on_train_begin(logs)


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """Load a model as Keras does, with a DistributedOptimizer that goes on from the saved step.

    `legacy_opts` has no effect, since the file says which kind of optimizer it has.
    """
    known = {each.__name__: each for each in (SyncBatchNormalization, *(custom_optimizers or ()))}
    model = tf_keras.models.load_model(filepath, known | (custom_objects or {}))
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression, **options)
    return model
