"""Fast, checked allreduce and data-parallel training, with or without MPI.

Public are the names in `__all__` here, in `optim`, in `elastic` and in each framework's front end.
"""

import importlib.util as _util

if not _util.find_spec("ringreduce._native"):
    raise ImportError(
        f"{__path__[0]} is ringreduce's source, which has not been compiled for this Python, and "
        "hides any installed copy. Run your script from another folder, or `pip install -e .`."
    )

from ringreduce import _former_names, elastic, optim  # noqa: F401
from ringreduce._version import __version__
from ringreduce.core.collectives.empty import empty
from ringreduce.core.collectives.handles import poll, synchronize
from ringreduce.core.collectives.objects import allgather_object, broadcast_object
from ringreduce.core.collectives.pairs import recv, send
from ringreduce.core.collectives.reductions import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    grouped_reducescatter,
    grouped_reducescatter_async,
    reducescatter,
    reducescatter_async,
)
from ringreduce.core.collectives.transfers import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
)
from ringreduce.core.errors import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    RankLostError,
    RingReduceError,
    StallError,
)
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.groups.world import (
    cross_rank,
    cross_size,
    is_initialized,
    local_rank,
    local_size,
    rank,
    size,
)
from ringreduce.core.ops import Adasum, Average, Max, Min, Product, Sum
from ringreduce.core.tensors.compression import Compression
from ringreduce.job.lifecycle import (
    add_process_set,
    init,
    remove_process_set,
    shutdown,
    start_timeline,
    stop_timeline,
)
from ringreduce.launch.function import run
from ringreduce.training.broadcasts import broadcast_optimizer_state, broadcast_parameters
from ringreduce.training.datasets import shard
from ringreduce.training.distributed_optimizer import DistributedOptimizer
from ringreduce.training.joining import join

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedOptimizer",
    "HorovodInternalError",
    "HostsUpdatedInterrupt",
    "Max",
    "Min",
    "MismatchError",
    "ProcessSet",
    "Product",
    "RankLostError",
    "RingReduceError",
    "StallError",
    "Sum",
    "__version__",
    "add_process_set",
    "allgather",
    "allgather_async",
    "allgather_object",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "cross_rank",
    "cross_size",
    "elastic",
    "empty",
    "global_process_set",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init",
    "is_initialized",
    "join",
    "local_rank",
    "local_size",
    "optim",
    "poll",
    "rank",
    "recv",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "run",
    "send",
    "shard",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
    "synchronize",
]
