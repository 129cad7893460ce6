"""The front end for TensorFlow: `import ringreduce.tensorflow as hvd` replaces
`horovod.tensorflow`.

Only the names listed here are public.

The collectives have Horovod's signatures and gradients. Integers keep their dtype, and
`IndexedSlices` stay sparse. Variables pair up by place, and one with open dimensions takes the
root's shape.

In a graph, operations pair up by `name` or, without one, by the order in which each function built
them. So name those of a function that is not the same on all ranks. In a session, one `tf.function`
that holds a collective must not run twice at the same time.

An eager error has Horovod's type from `tf.errors` as well as its own. From a graph, a bad argument
arrives as `InvalidArgumentError`, and all else as `UnknownError`. A gradient that is None on some
ranks only counts as zeros, except in a session and for a tape, where you must pass zeros.
"""

from typing import TYPE_CHECKING

try:
    import tensorflow as _tensorflow  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"ringreduce.tensorflow needs TensorFlow ({_error}). Run "
        '`pip install "ringreduce[tensorflow]"`.'
    ) from _error

from ringreduce import horovod_api as _horovod_api
from ringreduce.horovod_api import *  # noqa: F403
from ringreduce.tensorflow import elastic
from ringreduce.tensorflow.broadcasts import (
    BroadcastGlobalVariablesHook,
    allgather_object,
    broadcast_,
    broadcast_global_variables,
    broadcast_object,
    broadcast_object_fn,
    broadcast_variables,
)
from ringreduce.tensorflow.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from ringreduce.tensorflow.compression import Compression
from ringreduce.tensorflow.job import (
    is_homogeneous,
    join,
    local_rank_op,
    local_size_op,
    process_set_included_op,
    rank_op,
    size_op,
)
from ringreduce.tensorflow.optimizer import DistributedOptimizer
from ringreduce.tensorflow.tape import DistributedGradientTape, PartialDistributedGradientTape

if TYPE_CHECKING:
    from ringreduce.keras import SyncBatchNormalization

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "elastic",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "is_homogeneous",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _horovod_api.__all__


def __getattr__(name: str) -> object:
    if name != "SyncBatchNormalization":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ringreduce.tensorflow import keras  # It is imported late because it imports this package.

    return keras.SyncBatchNormalization
