"""Runs Gloo or NCCL through torch.distributed, for the benchmarks to compare with."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

import ringreduce as rr
from ringreduce.core.groups.world import world
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors.arrays import Array
from ringreduce.torch.bridge import tensor_of


@contextmanager
def running(backend: str = "gloo") -> Iterator[None]:
    """Keep a process group open. Every rank must enter this."""
    host = world().roster.hostnames[0]
    if rr.local_size() == rr.size():
        host = "127.0.0.1"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = TCPStore(host, 0, is_master=True) if rr.rank() == 0 else None
    port = rr.broadcast_object(store and store.port)
    store = store or TCPStore(host, port)
    torch.distributed.init_process_group(backend, store=store, rank=rr.rank(), world_size=rr.size())
    yield
    torch.distributed.destroy_process_group()


def allreduce(array: Array, op: ReduceOp = rr.Sum) -> Callable[[], object]:
    """Return a call that reduces in place. It uses the process group, to skip torch's checks."""
    group, tensors = torch.distributed.group.WORLD, [tensor_of(array)]
    assert group is not None
    options = torch.distributed.AllreduceOptions()
    if op is rr.Average:
        options.reduceOp = torch.distributed.ReduceOp.AVG  # type: ignore[assignment]
    if not tensors[0].is_cuda:
        return lambda: group.allreduce(tensors, options).wait()
    options.asyncOp = False  # As in `all_reduce`, NCCL then runs on the current stream.
    return lambda: (work := group.allreduce(tensors, options)) and work.wait()
