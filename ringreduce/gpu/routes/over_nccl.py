"""The communicator for ranks that each have a GPU of their own."""

import ctypes
import warnings
from functools import cache, partial
from typing import Any

from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Average, Max, Min, Product, ReduceOp, Sum
from ringreduce.core.tensors.cuda import Step, Stream
from ringreduce.gpu.routes.communicator import Blocks, Communicator

_OPS = {Average: "AVG", Sum: "SUM", Min: "MIN", Max: "MAX", Product: "PROD"}


@cache
def binding() -> Any:
    """CuPy's binding, or None if the library is not installed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Every rank would warn, and connect.py says it once.
        from cupy.cuda import nccl
    return nccl if nccl.available else None


def nccl_version() -> int:
    return int(binding().get_version()) if binding() else 0


def new_communicator(group: Group) -> Any:
    """Collective."""
    nccl, roster = binding(), group.roster
    unique_id = group.rendezvous.share(nccl.get_unique_id() if roster.rank == 0 else None)[0]
    communicator = nccl.NcclCommunicator(roster.size, unique_id, roster.rank)
    # Freeing the object destroys the communicator, which would make a failing rank wait for the
    # others as it exits. So it is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(communicator))
    return communicator


@cache
def codes_of(dtype: str, op: ReduceOp) -> tuple[int, int]:
    return getattr(binding(), f"NCCL_{dtype.upper()}"), getattr(binding(), f"NCCL_{_OPS[op]}")


class OverNccl(Communicator):
    ROUTE = "NCCL"
    ABORT_RELEASES_PEERS = True

    def __init__(self, group: Group) -> None:
        """Collective."""
        self._nccl, self._comm = binding(), new_communicator(group)
        self._rank, self._bytes = group.roster.rank, self._nccl.NCCL_UINT8

    def allreduce(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        arguments = send, receive, length, *codes_of(dtype, op), stream.ptr
        return [partial(self._comm.allReduce, *arguments)]

    def reducescatter(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        arguments = send, receive, length, *codes_of(dtype, op), stream.ptr
        return [partial(self._comm.reduceScatter, *arguments)]

    def broadcast(
        self, send: int, receive: int, size: int, root: int, stream: Stream
    ) -> list[Step]:
        send = send if root == self._rank else receive
        return [partial(self._comm.broadcast, send, receive, size, self._bytes, root, stream.ptr)]

    def allgather(self, tensors: list[tuple[int, Blocks]], stream: Stream) -> list[Step]:
        steps: list[Step] = []
        for send, receive in tensors:
            spans = receive.spans()
            if (size := spans[0][1]) and all(each == size for _, each in spans):
                arguments = send, receive.address, size, self._bytes, stream.ptr
                steps.append(partial(self._comm.allGather, *arguments))
                continue
            for root, (address, size) in enumerate(spans):  # NCCL has no uneven allgather.
                if size:
                    steps += self.broadcast(send, address, size, root, stream)
        return [self._nccl.groupStart, *steps, self._nccl.groupEnd]

    def alltoall(self, send: Blocks, receive: Blocks, stream: Stream) -> list[Step]:
        steps = [
            partial(transfer, address, size, self._bytes, peer, stream.ptr)
            for transfer, blocks in ((self._comm.send, send), (self._comm.recv, receive))
            for peer, (address, size) in enumerate(blocks.spans())
            if size
        ]
        return [self._nccl.groupStart, *steps, self._nccl.groupEnd]

    def check(self) -> None:
        self._comm.check_async_error()

    def close(self) -> None:
        self._comm.destroy()

    def abort(self) -> None:
        self._comm.abort()
