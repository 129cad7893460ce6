"""Fast, checked allreduce and data-parallel training, started by MPI.

Only the names listed here and in `ringreduce.optim` are public.
"""

from ringreduce import optim
from ringreduce._version import __version__
from ringreduce.core.collectives import (
    allgather,
    allreduce,
    allreduce_,
    barrier,
    broadcast,
    broadcast_,
    grouped_allreduce,
    grouped_allreduce_,
)
from ringreduce.core.errors import (
    HorovodInternalError,
    MismatchError,
    RankLostError,
    RingReduceError,
    StallError,
)
from ringreduce.core.objects import allgather_object, broadcast_object
from ringreduce.core.ops import Average, Max, Min, Product, Sum
from ringreduce.core.sharding import shard
from ringreduce.core.world import (
    cross_rank,
    cross_size,
    init,
    is_initialized,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)
from ringreduce.training.broadcasts import broadcast_optimizer_state, broadcast_parameters
from ringreduce.training.distributed_optimizer import DistributedOptimizer

__all__ = [
    "Average",
    "DistributedOptimizer",
    "HorovodInternalError",
    "Max",
    "Min",
    "MismatchError",
    "Product",
    "RankLostError",
    "RingReduceError",
    "StallError",
    "Sum",
    "__version__",
    "allgather",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "grouped_allreduce",
    "grouped_allreduce_",
    "init",
    "is_initialized",
    "local_rank",
    "local_size",
    "optim",
    "rank",
    "shard",
    "shutdown",
    "size",
]
