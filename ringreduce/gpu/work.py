"""One rank's part in one GPU operation, as the caller hands it to the NCCL thread."""

import threading
from dataclasses import dataclass, field

from ringreduce.core.tensors import cuda
from ringreduce.gpu.flight import Launch
from ringreduce.gpu.forms import Form


def _locked() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Work:
    """On a rank that has joined, this starts out with no arrays and no stream."""

    form: Form
    inputs: list[cuda.GpuArray] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # These are the inputs' addresses.
    # An allgather or an alltoall has no results until the launch, when their shapes are known.
    results: list[cuda.GpuArray] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)  # An alltoall sends these rows to each rank.
    originals: object = None  # This keeps alive what the inputs are being copied from.
    stream: cuda.Stream = None  # This is the caller's stream, on which results are allocated.
    # It fires once `stream` has made the inputs and is done with the results' memory.
    ready: cuda.Event = None

    launch: Launch | None = None
    launched: threading.Lock = field(default_factory=_locked)  # It is quicker than an Event.


def addresses(arrays: list[cuda.GpuArray]) -> list[int]:
    return [array.data.ptr for array in arrays]
