"""What moves a process set's data between GPUs."""

import abc
from itertools import pairwise
from typing import NamedTuple

from ringreduce.core.ops import ReduceOp
from ringreduce.core.tensors import cuda
from ringreduce.core.tensors.cuda import Step, Stream
from ringreduce.gpu.kernels import SIZES


class Blocks(NamedTuple):
    """Memory that has a block for each rank."""

    address: int
    offsets: list[int]  # These are where each block starts, and then the total, in bytes.

    def spans(self) -> list[tuple[int, int]]:
        """Each block's address and size."""
        return [(self.address + start, end - start) for start, end in pairwise(self.offsets)]


class Communicator(abc.ABC):
    """A transfer's method returns the steps that queue it on the stream, which can be run many
    times. `send` and `receive` are addresses, and may be equal."""

    ROUTE = "none"
    # Do its steps also wait on the host, for the stream and for the other ranks?
    BLOCKS = False
    # Can other ranks' calls end with wrong data, and no error, once this one aborts?
    ABORT_RELEASES_PEERS = False

    @abc.abstractmethod
    def allreduce(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]: ...

    @abc.abstractmethod
    def reducescatter(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        """Each rank receives `length` elements."""

    @abc.abstractmethod
    def broadcast(
        self, send: int, receive: int, size: int, root: int, stream: Stream
    ) -> list[Step]: ...

    @abc.abstractmethod
    def allgather(self, tensors: list[tuple[int, Blocks]], stream: Stream) -> list[Step]:
        """Each pair is the address of a tensor to send, and the memory that receives it."""

    @abc.abstractmethod
    def alltoall(self, send: Blocks, receive: Blocks, stream: Stream) -> list[Step]: ...

    def check(self) -> None:  # noqa: B027
        """Raise if queued work has failed."""

    def close(self) -> None:  # noqa: B027
        """Every rank must call this, once all queued work has ended."""

    def abort(self) -> None:  # noqa: B027
        """End queued work, which leaves its results undefined."""


class Alone(Communicator):
    """The communicator of a single rank, which needs no NCCL."""

    def allreduce(
        self, send: int, receive: int, length: int, dtype: str, op: ReduceOp, stream: Stream
    ) -> list[Step]:
        return cuda.copying(receive, send, length * SIZES[dtype], stream)

    reducescatter = allreduce

    def broadcast(
        self, send: int, receive: int, size: int, root: int, stream: Stream
    ) -> list[Step]:
        return cuda.copying(receive, send, size, stream)

    def allgather(self, tensors: list[tuple[int, Blocks]], stream: Stream) -> list[Step]:
        steps = []
        for send, receive in tensors:
            steps += cuda.copying(receive.address, send, receive.offsets[-1], stream)
        return steps

    def alltoall(self, send: Blocks, receive: Blocks, stream: Stream) -> list[Step]:
        return self.allgather([(send.address, receive)], stream)
