"""The front end for JAX and Optax. Only the names listed here are public."""

try:
    import jax as _jax  # noqa: F401
    import optax as _optax  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"ringreduce.jax needs JAX and Optax ({_error}). In the ringreduce source, run "
        '`pip install ".[jax]"`.'
    ) from _error

import ringreduce as _core
from ringreduce import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    MismatchError,
    ProcessSet,
    Product,
    RankLostError,
    RingReduceError,
    StallError,
    Sum,
    cross_rank,
    cross_size,
    global_process_set,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shard,
    size,
)
from ringreduce.jax import elastic
from ringreduce.jax.bridge import in_order as _in_order
from ringreduce.jax.collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_parameters,
    reducescatter,
)
from ringreduce.jax.optimizer import (
    DistributedOptimizer,
    DistributedState,
    broadcast_optimizer_state,
)

add_process_set = _in_order(_core.add_process_set)
allgather_object = _in_order(_core.allgather_object)
barrier = _in_order(_core.barrier)
broadcast_object = _in_order(_core.broadcast_object)
remove_process_set = _in_order(_core.remove_process_set)
shutdown = _in_order(_core.shutdown)
start_timeline = _in_order(_core.start_timeline)
stop_timeline = _in_order(_core.stop_timeline)

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "DistributedState",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "RankLostError",
    "RingReduceError",
    "StallError",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "elastic",
    "global_process_set",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "rank",
    "reducescatter",
    "remove_process_set",
    "shard",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]
