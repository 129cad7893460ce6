"""The communicator for ranks that NCCL cannot serve: through pinned memory and the CPU ring."""

from typing import Any

import numpy as np

from ringreduce.core.collectives.submit import GROUPED, IN_PLACE, signal, submit
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors import cuda
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import dtype_named
from ringreduce.gpu.communicator import Blocks, Communicator
from ringreduce.gpu.kernels import SIZES


class ThroughHost(Communicator):
    ROUTE = "host memory"
    BLOCKS = True

    def __init__(self, stream: cuda.Stream, twin: Group) -> None:
        """`twin` has the process set's ranks and an engine of its own, since the set's own engine
        takes no calls from a rank that has joined."""
        super().__init__(stream)
        self._twin = twin

    def _download(self, address: int, size: int) -> Array:
        host = cuda.pinned(size)
        cuda.copy(host.ctypes.data, address, size, self._stream)
        self._stream.synchronize()
        return host

    def _upload(self, address: int, host: Array) -> None:
        cuda.copy(address, host.ctypes.data, host.nbytes, self._stream)
        self._stream.synchronize()  # before `host` is freed

    def _run(self, kind: Kind, tensors: Any, mode: int = 0, argument: Any = None) -> Any:
        return submit(self._twin, kind, tensors, mode, None, argument)

    def allreduce(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        host = self._download(send, length * SIZES[dtype]).view(dtype_named(dtype))
        self._upload(receive, self._run(Kind.ALLREDUCE, host, IN_PLACE, op))

    def reducescatter(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        size = self._twin.roster.size * length * SIZES[dtype]
        host = self._download(send, size).view(dtype_named(dtype))
        self._upload(receive, _pinned(self._run(Kind.REDUCESCATTER, host, 0, op)))

    def broadcast(self, send: int, receive: int, size: int, root: int) -> None:
        roster = self._twin.roster
        host = self._download(send, size) if root == roster.rank else cuda.pinned(size)
        self._upload(receive, self._run(Kind.BROADCAST, host, IN_PLACE, roster.job_ranks[root]))

    def allgather(self, tensors: list[tuple[int, Blocks]]) -> None:
        rank = self._twin.roster.rank
        own = [self._download(send, receive.spans()[rank][1]) for send, receive in tensors]
        gathered = self._run(Kind.ALLGATHER, own, GROUPED)
        for (_, receive), host in zip(tensors, gathered, strict=True):
            self._upload(receive.address, _pinned(host))

    def alltoall(self, send: Blocks, receive: Blocks) -> None:
        host, sizes = self._download(send.address, send.offsets[-1]), np.diff(send.offsets).tolist()
        self._upload(receive.address, _pinned(self._run(Kind.ALLTOALL, host, 0, sizes)[0]))

    def close(self) -> None:
        signal(self._twin, Kind.SHUTDOWN)
        self._twin.rendezvous.close()

    def abort(self) -> None:
        self._twin.abandon("the GPU path has failed")


def _pinned(array: Array) -> Array:
    copy = cuda.pinned(array.nbytes)
    copy[:] = array.view(np.uint8)
    return copy
