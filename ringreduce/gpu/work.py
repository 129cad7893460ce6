"""One rank's part in one GPU operation, from the call until its launch."""

import threading
from collections.abc import Sequence
from operator import attrgetter

from ringreduce._native import Ticket
from ringreduce.core.tensors import cuda
from ringreduce.gpu.flight import Launch
from ringreduce.gpu.forms import Form

_ADDRESS = attrgetter("data.ptr")


class Work:
    """On a rank that has joined, this has no arrays and no stream."""

    originals: object = None  # This keeps alive the tensors that the inputs are views or copies of.
    splits: Sequence[int] = ()  # An alltoall sends these rows to each rank.
    # It fires once `stream` has made the inputs and is done with the results' memory.
    ready: cuda.Event = None
    match: Ticket | None = None  # Whoever launches the work sets this first.
    launch: Launch | None = None
    # A caller who waits for the NCCL thread leaves a lock here, which is quicker than an Event.
    launched: "threading.Lock | None" = None

    def __init__(self, form: Form, inputs: list[cuda.GpuArray], stream: cuda.Stream) -> None:
        self.form, self.inputs = form, inputs
        self.stream = stream  # This is the caller's.
        self.allocator = cuda.current_allocator()
        # These are the inputs until there are others. An allgather or an alltoall gets its own only
        # at the launch, when their shapes are known.
        self.results = inputs
        self.sources = self.targets = addresses(inputs) or [0] * len(form.items)
        # We cannot tell which stream made an array, so it stays alive until the GPU is done.
        self.held_bytes = 0 if self.allocator in cuda.guarding_allocators else form.size


def addresses(arrays: list[cuda.GpuArray]) -> list[int]:
    return list(map(_ADDRESS, arrays))
