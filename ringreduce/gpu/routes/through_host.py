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
from ringreduce.core.tensors.cuda import Step, Stream
from ringreduce.gpu.kernels import SIZES
from ringreduce.gpu.routes.communicator import Blocks, Communicator


class ThroughHost(Communicator):
    ROUTE = "host memory"
    BLOCKS = True

    def __init__(self, twin: Group) -> None:
        """`twin` has the process set's ranks and an engine of its own, since the set's own engine
        takes no calls from a rank that has joined."""
        self._twin = twin

    def _run(self, kind: Kind, tensors: Any, mode: int = 0, argument: Any = None) -> Any:
        return submit(self._twin, kind, tensors, mode, None, argument)

    def allreduce(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        def step() -> None:
            host = _download(send, length * SIZES[dtype], stream).view(dtype_named(dtype))
            _upload(receive, self._run(Kind.ALLREDUCE, host, IN_PLACE, op), stream)

        return [step]

    def reducescatter(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        def step() -> None:
            size = self._twin.roster.size * length * SIZES[dtype]
            host = _download(send, size, stream).view(dtype_named(dtype))
            _upload(receive, _pinned(self._run(Kind.REDUCESCATTER, host, 0, op)), stream)

        return [step]

    def broadcast(
        self, send: int, receive: int, size: int, root: int, stream: Stream
    ) -> list[Step]:
        def step() -> None:
            roster = self._twin.roster
            host = _download(send, size, stream) if root == roster.rank else cuda.pinned(size)
            self._run(Kind.BROADCAST, host, IN_PLACE, roster.job_ranks[root])
            _upload(receive, host, stream)

        return [step]

    def allgather(self, tensors: list[tuple[int, Blocks]], stream: Stream) -> list[Step]:
        def step() -> None:
            rank = self._twin.roster.rank
            own = [_download(send, receive.spans()[rank][1], stream) for send, receive in tensors]
            gathered = self._run(Kind.ALLGATHER, own, GROUPED)
            for (_, receive), host in zip(tensors, gathered, strict=True):
                _upload(receive.address, _pinned(host), stream)

        return [step]

    def alltoall(self, send: Blocks, receive: Blocks, stream: Stream) -> list[Step]:
        def step() -> None:
            host = _download(send.address, send.offsets[-1], stream)
            rows, _ = self._run(Kind.ALLTOALL, host, 0, np.diff(send.offsets).tolist())
            _upload(receive.address, _pinned(rows), stream)

        return [step]

    def close(self) -> None:
        signal(self._twin, Kind.SHUTDOWN)
        self._twin.rendezvous.close()

    def abort(self) -> None:
        self._twin.abandon("the GPU path has failed")


def _download(address: int, size: int, stream: Stream) -> Array:
    host = cuda.pinned(size)
    _copy(host.ctypes.data, address, size, stream)
    return host


def _upload(address: int, host: Array, stream: Stream) -> None:
    _copy(address, host.ctypes.data, host.nbytes, stream)


def _copy(target: int, source: int, size: int, stream: Stream) -> None:
    for step in cuda.copying(target, source, size, stream):
        step()
    stream.synchronize()


def _pinned(array: Array) -> Array:
    copy = cuda.pinned(array.nbytes)
    copy[:] = array.view(np.uint8)
    return copy
