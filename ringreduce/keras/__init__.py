"""The front end for Keras 3, on TensorFlow, PyTorch or JAX: `import ringreduce.keras as hvd`
replaces `horovod.keras`.

Only the names listed here, in `callbacks` and in `elastic` are public.
"""

try:
    import keras as _keras  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"ringreduce.keras needs Keras 3 and a back end ({_error}). Run "
        '`pip install "ringreduce[keras,tensorflow]"`, or set KERAS_BACKEND to torch or jax.'
    ) from _error

from ringreduce import Compression
from ringreduce import horovod_api as _horovod_api
from ringreduce.horovod_api import *  # noqa: F403
from ringreduce.keras import callbacks, elastic
from ringreduce.keras.collectives import (
    allgather,
    allgather_object,
    allreduce,
    broadcast,
    broadcast_global_variables,
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_variables,
    reducescatter,
)
from ringreduce.keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer
from ringreduce.keras.saving import load_model
from ringreduce.keras.sync_batch_norm import SyncBatchNormalization

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += _horovod_api.__all__
