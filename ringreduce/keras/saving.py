"""Opens a saved model for training on all ranks."""

import os
from collections.abc import Iterable
from typing import Any

import keras

from ringreduce.core.notices import logger
from ringreduce.core.tensors.compression import Compression
from ringreduce.keras.keras_2 import is_tf_keras
from ringreduce.keras.optimizer import DistributedOptimizer
from ringreduce.keras.sync_batch_norm import SyncBatchNormalization


def load_model(
    filepath: str | os.PathLike[str],
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> Any:
    """Load a model as Keras does, with a DistributedOptimizer that goes on from the saved step.

    A file holds none of that optimizer's `options`. `legacy_opts` has no effect.

    Nor does it hold `skipped_steps` or accumulated passes. Keras's own `load_model`, `pickle` and
    `deepcopy` give a plain model.
    """
    if is_tf_keras():
        logger.warning(
            "ringreduce.keras opens %s with Keras 3, which drops the state of a Keras 2 optimizer. "
            "For tf_keras, import ringreduce.tensorflow.keras.",
            filepath,
        )
    known = {each.__name__: each for each in custom_optimizers or ()} | (custom_objects or {})
    if not str(filepath).endswith((".h5", ".hdf5")):  # HDF5 does not tell our layer from Keras's.
        known.setdefault(SyncBatchNormalization.__name__, SyncBatchNormalization)
    model = keras.saving.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression, **options)
    return model
