"""The communicator for ranks that each have a GPU of their own."""

import ctypes
import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Average, Max, Min, Product, ReduceOp, Sum
from ringreduce.core.tensors import cuda
from ringreduce.gpu.communicator import Blocks, Communicator

_OPS = {Average: "AVG", Sum: "SUM", Min: "MIN", Max: "MAX", Product: "PROD"}


@functools.cache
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


@functools.cache
def codes_of(dtype: str, op: ReduceOp) -> tuple[int, int]:
    return getattr(binding(), f"NCCL_{dtype.upper()}"), getattr(binding(), f"NCCL_{_OPS[op]}")


class OverNccl(Communicator):
    ROUTE = "NCCL"
    ABORT_RELEASES_PEERS = True

    def __init__(self, stream: cuda.Stream, group: Group) -> None:
        """Collective."""
        super().__init__(stream)
        self._nccl, self._comm = binding(), new_communicator(group)
        self._rank, self._bytes = group.roster.rank, self._nccl.NCCL_UINT8

    @contextmanager
    def _one_launch(self) -> Iterator[None]:
        self._nccl.groupStart()
        try:
            yield
        finally:
            self._nccl.groupEnd()

    def allreduce(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        self._comm.allReduce(send, receive, length, *codes_of(dtype, op), self._stream.ptr)

    def reducescatter(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        self._comm.reduceScatter(send, receive, length, *codes_of(dtype, op), self._stream.ptr)

    def broadcast(self, send: int, receive: int, size: int, root: int) -> None:
        send = send if root == self._rank else receive
        self._comm.broadcast(send, receive, size, self._bytes, root, self._stream.ptr)

    def allgather(self, tensors: list[tuple[int, Blocks]]) -> None:
        with self._one_launch():
            for send, receive in tensors:
                spans = receive.spans()
                if (size := spans[0][1]) and all(each == size for _, each in spans):
                    self._comm.allGather(send, receive.address, size, self._bytes, self._stream.ptr)
                    continue
                for root, (address, size) in enumerate(spans):  # NCCL has no uneven allgather.
                    if size:
                        self.broadcast(send, address, size, root)

    def alltoall(self, send: Blocks, receive: Blocks) -> None:
        with self._one_launch():
            for transfer, blocks in ((self._comm.send, send), (self._comm.recv, receive)):
                for peer, (address, size) in enumerate(blocks.spans()):
                    if size:
                        transfer(address, size, self._bytes, peer, self._stream.ptr)

    def check(self) -> None:
        self._comm.check_async_error()

    def close(self) -> None:
        self._comm.destroy()

    def abort(self) -> None:
        self._comm.abort()
