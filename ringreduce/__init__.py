"""Fast, checked allreduce and data-parallel training, with or without MPI.

Public are the names in `__all__` here, in `optim`, in `elastic` and in each framework's front end.

Every rank makes each collective call. One whose name ends in `_` writes the result into its
argument. A `grouped_` one takes a list, whose dtypes may be mixed, and makes one transfer. An
`_async` one returns a handle for `poll` and `synchronize`.

A tensor is a NumPy array of any shape, strides or byte order, a scalar, anything that NumPy can
convert, or a CUDA tensor. One that is not C-contiguous costs a temporary copy.

Calls with a `name` are matched by kind and name, in any order. Others are matched in the order in
which each rank makes them, so several threads need names. A name has at most 4,096 bytes, a process
set at most 250,000 operations in flight, and a job at most 256 process sets.

A call that a rank refuses with a `ValueError` or `TypeError` still counts: the other ranks get a
`MismatchError`, and the job can go on. It cannot if the fault is the `name` and not all ranks made
it, since calls might then pair up wrongly. If a signal's handler raises during a blocking call, the
call still takes place for the other ranks. Your arrays are then no longer touched, except those
from `empty`.

A process that a rank starts, such as a data loader, is not a rank. There `rank`, `size` and `shard`
answer as in its parent, after an `init()` if it was spawned, and a collective raises.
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
