"""Arrays that lie in shared memory, where an allreduce needs no copy of them."""

import os
from typing import Any

import numpy as np

from ringreduce import _native
from ringreduce.core.bootstrap.links import SHARED_MEMORY
from ringreduce.core.bootstrap.shared_memory import map_together
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.tensors.arrays import Array, native_order, sendable


def empty(shape: Any, dtype: Any = float, *, process_set: ProcessSet = global_process_set) -> Array:
    """Like `numpy.empty`, for an array that an `allreduce_` on that process set reduces faster.

    Every rank calls this with the same arguments. If they are not all on one host with shared
    memory, the array is an ordinary one.

    It lies in `/dev/shm`, where it is reduced with no copy and to the same bits. That holds for its
    contiguous views too, and for `torch.from_numpy` of it, if all ranks pass the same ones with no
    factor or compression. Making one is slow, so keep it until `shutdown`. A forked child shares
    it.

    Ranks write into each other's arrays. If a call raises because a rank is frozen, that rank may
    wake and still write 256 KiB into yours. So after such an error, restore a checkpoint into a new
    array.
    """
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER):
        sendable(native_order(np.dtype(dtype)), "the array")
        # This lets NumPy check the shape as usual, without allocating the array.
        like = np.broadcast_to(np.zeros((), dtype), np.empty(shape, []).shape)
    roster, stride = group.roster, _native.stride_for(like.nbytes)

    def gather(own: object) -> Any:
        return gather_objects(group, own, f"empty of {like.dtype} {like.shape}")

    def attach(fd: int) -> Array:
        # Each rank reserves its own, which puts the pages near its cores.
        os.posix_fallocate(fd, roster.rank * stride, stride)
        return group.engine.map_array(fd, like.nbytes, roster.rank)

    gather(None)  # This compares the ranks' arguments, even if they share no memory.
    memory = None
    if group.link == SHARED_MEMORY and like.nbytes:
        size, fallback = roster.size * stride, "empty() gives an ordinary array"
        memory = map_together(gather, roster, attach, size, fallback)
    if memory is None:
        return np.empty(like.shape, like.dtype)
    return memory.view(like.dtype).reshape(like.shape)
