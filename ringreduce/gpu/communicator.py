"""What moves a process set's data between GPUs. Only the NCCL thread uses one."""

import abc
from itertools import pairwise
from typing import NamedTuple

from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors import cuda
from ringreduce.gpu.kernels import SIZES


class Blocks(NamedTuple):
    """Memory that has a block for each rank."""

    address: int
    offsets: list[int]  # These are where each block starts, and then the total, in bytes.

    def spans(self) -> list[tuple[int, int]]:
        """Each block's address and size."""
        return [(self.address + start, end - start) for start, end in pairwise(self.offsets)]


class Communicator(abc.ABC):
    """Calls are queued on the stream. `send` and `receive` are addresses, and may be equal."""

    ROUTE = "none"
    # Does a call also wait on the host, for the stream and for the other ranks?
    BLOCKS = False
    # Can other ranks' calls end with wrong data, and no error, once this one aborts?
    ABORT_RELEASES_PEERS = False

    def __init__(self, stream: cuda.Stream) -> None:
        self._stream = stream

    @abc.abstractmethod
    def allreduce(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None: ...

    @abc.abstractmethod
    def reducescatter(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        """Each rank receives `length` elements."""

    @abc.abstractmethod
    def broadcast(self, send: int, receive: int, size: int, root: int) -> None: ...

    @abc.abstractmethod
    def allgather(self, tensors: list[tuple[int, Blocks]]) -> None:
        """Each pair is the address of a tensor to send, and the memory that receives it."""

    @abc.abstractmethod
    def alltoall(self, send: Blocks, receive: Blocks) -> None: ...

    def check(self) -> None:  # noqa: B027
        """Raise if queued work has failed."""

    def close(self) -> None:  # noqa: B027
        """Every rank must call this, once all queued work has ended."""

    def abort(self) -> None:  # noqa: B027
        """End queued work, which leaves its results undefined."""


class Alone(Communicator):
    """The communicator of a single rank, which needs no NCCL."""

    def allreduce(self, send: int, receive: int, length: int, dtype: str, op: ReduceOp) -> None:
        cuda.copy(receive, send, length * SIZES[dtype], self._stream)

    reducescatter = allreduce

    def broadcast(self, send: int, receive: int, size: int, root: int) -> None:
        cuda.copy(receive, send, size, self._stream)

    def allgather(self, tensors: list[tuple[int, Blocks]]) -> None:
        for send, receive in tensors:
            cuda.copy(receive.address, send, receive.offsets[-1], self._stream)

    def alltoall(self, send: Blocks, receive: Blocks) -> None:
        self.allgather([(send.address, receive)])
