"""One rank's part in one GPU operation, as the caller hands it to the NCCL thread."""

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ringreduce.core.tensors import cuda
from ringreduce.gpu.forms import Form

if TYPE_CHECKING:
    from ringreduce.gpu.flight import Launch


def _locked() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


@dataclass(eq=False)
class Work:
    """A rank that has joined has only a form."""

    form: Form
    inputs: list[cuda.GpuArray] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # their addresses
    # Where the ranks' rows decide the shapes, there are none until the launch.
    results: list[cuda.GpuArray] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    splits: list[int] = field(default_factory=list)  # an alltoall's rows for each rank
    originals: object = None  # what the inputs are being copied from
    stream: cuda.Stream = None  # the caller's, to which new results belong
    ready: cuda.Event = None  # once that has made the inputs, and is done with the results' memory

    launch: "Launch | None" = None
    launched: threading.Lock = field(default_factory=_locked)  # quicker than an Event


def addresses(arrays: list[cuda.GpuArray]) -> list[int]:
    return [array.data.ptr for array in arrays]
