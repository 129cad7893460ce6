"""The front end for JAX and Optax. Only the names listed here are public.

The collectives take and return pytrees, inside and outside `jit` and `lax.scan`, but not under
`vmap`, `jvp` or `jax.checkpoint`. An error in a compiled function arrives as a `JaxRuntimeError`
with our message.

- Under `jit` or `grad`, `allgather` needs the same number of rows on every rank. `alltoall` always
  does.
- Outside `jit`, the broadcasts of parameters and state give each leaf the root's shape.
- Only the broadcasts take typed PRNG keys. For the others, pass `jax.random.key_data(key)`.
- Gradients are those of the sum of all ranks' losses. `Min`, `Max` and `Product` have none.
- The average of integers has JAX's default float type.
"""

try:
    import jax as _jax  # noqa: F401
    import optax as _optax  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f'ringreduce.jax needs JAX and Optax ({_error}). Run `pip install "ringreduce[jax]"`.'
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
