"""The front end for PyTorch: `import ringreduce.torch as hvd` replaces `horovod.torch`.

Only the names listed here are public.

The collectives have Horovod's signatures, and take tensors of any dtype and strides. Integers keep
their dtype, and round towards zero. The blocking forms that return a new tensor are differentiable,
by Horovod's definitions. The input's gradient is:

- for `allreduce`, the same allreduce of the output's;
- for `allgather`, this rank's rows of the average;
- for `broadcast`, the average on the root, and zeros elsewhere;
- for `alltoall`, the reverse alltoall;
- for `reducescatter`, the allgather, times both factors, and times the number of ranks for `Sum`.
"""

try:
    import torch as _torch  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f'ringreduce.torch needs PyTorch ({_error}). Run `pip install "ringreduce[torch]"`.'
    ) from _error

import sys as _sys

from ringreduce import horovod_api as _horovod_api
from ringreduce.horovod_api import *  # noqa: F403
from ringreduce.torch import elastic
from ringreduce.torch.backend.start import init_process_group
from ringreduce.torch.backend.start import register as _register
from ringreduce.torch.broadcasts import broadcast_optimizer_state, broadcast_parameters
from ringreduce.torch.collectives.reductions import (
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
    sparse_allreduce_async,
)
from ringreduce.torch.collectives.transfers import (
    allgather,
    allgather_async,
    allgather_object,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    broadcast_object,
    grouped_allgather,
    grouped_allgather_async,
    join,
    poll,
    synchronize,
)
from ringreduce.torch.compression import Compression
from ringreduce.torch.optimizer import DistributedOptimizer
from ringreduce.torch.sync_batch_norm import SyncBatchNorm

_register()

# Released versions have written these module names into pickles.
_sys.modules |= {
    f"{__name__}.{name}": _sys.modules[f"{__name__}.collectives.{name}"]
    for name in ("reductions", "transfers")
}

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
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
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "init_process_group",
    "join",
    "poll",
    "reducescatter",
    "reducescatter_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _horovod_api.__all__
