"""Measures ringreduce's own time on the host for each GPU call. This is not a GPU result.

Every call to CUDA and NCCL is replaced by one that does nothing, so theirs is not in the figures.
`make bench` runs it.
"""

import ctypes
import json
import os
import statistics
import sys
import time

from gpu_jobs import gpu_environment, ranks_running

if "DOUBLE_BUILD" not in os.environ:
    command = list(map(str, ranks_running(2, __file__)))
    os.execve(sys.executable, command, gpu_environment())

import cupy
import numpy as np
import torch

import ringreduce as rr
from ringreduce.core.groups.world import world
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.torch import bridge
from ringreduce.training.gradients.averaging import Averaging

REAL_ARRAY = cupy.ndarray

import on_device  # noqa: E402, F401
from double import for_torch, streams  # noqa: E402

CALLS, ROUNDS = 1000, 41


class Idle:
    """A stream, an event and a kernel that do nothing."""

    ptr, null = 1, None

    def __init__(self, *_, **__):
        pass

    record = staticmethod(lambda event: event)
    is_capturing = staticmethod(bool)
    __call__ = __enter__ = __exit__ = wait_event = compile = use = staticmethod(lambda *_: None)


def array_at(address, shape, dtype):
    memory = cupy.cuda.UnownedMemory(address, 1 << 30, None, rr.rank())
    return REAL_ARRAY(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def silence_the_device():
    """The double has served to start NCCL. From here on, CuPy's real arrays are used."""
    cupy.cuda.Stream = cupy.cuda.Event = cupy.RawKernel = Idle
    idle = Idle.null = Idle()
    Idle.from_external = lambda _: idle
    cupy.cuda.get_current_stream = lambda: idle
    cupy.cuda.runtime.getDevice = rr.rank().__index__
    cupy.cuda.runtime.eventQuery = (0).__and__
    side = world().gpu._thread._stream
    side.record, side.wait_event = idle.record, idle.wait_event
    cupy.ndarray, cupy.empty = REAL_ARRAY, lambda shape, dtype: array_at(1 << 40, shape, dtype)
    cupy.asarray = lambda host: array_at(1 << 41, host.shape, host.dtype)
    nccl = ctypes.CDLL(os.path.join(os.environ["DOUBLE_BUILD"], "libnccl.so.2"))
    nccl.set_handler(nccl.do_nothing)


def buckets(early, last):
    """What the training layer does to send PyTorch's gradients, in buckets of 8."""
    averaging = Averaging(world(), Arithmetic(rr.Average), None)
    sent = [[torch.empty(1 << 18) for _ in range(8)] for _ in range(early + last)]

    def send():
        finishes = []
        for place, grads in enumerate(sent):
            with bridge.stream_of(grads):
                arrays = bridge.arrays_of(grads)
                finishes.append(averaging.start_in_place(arrays, f"#{place}", place >= early))
        for finish, grads in zip(finishes, sent, strict=True):
            with bridge.stream_of(grads):
                finish()

    return send


def microseconds(call, parts):
    rr.barrier()
    start = time.perf_counter()
    for _ in range(CALLS // parts):
        call()
    return float(rr.allreduce((time.perf_counter() - start) / CALLS * 1e6, op=rr.Max))


rr.init()
streams.setDevice(rr.rank())
rr.allreduce(cupy.asarray(np.ones(1)))
rr.barrier()
for_torch.install()
silence_the_device()
tensor = array_at(1 << 30, (1 << 18,), np.float32)
cases = {
    "allreduce_ of a CuPy array": (lambda: rr.allreduce_(tensor), 1),
    "allreduce of a CuPy array": (lambda: rr.allreduce(tensor), 1),
    "a bucket of 8 gradients that is waited for": (buckets(0, 1), 1),
    "each of 10 such buckets in flight together": (buckets(9, 1), 10),
}
rounds = [[microseconds(*case) for case in cases.values()] for _ in range(ROUNDS)]
if rr.rank() == 0:
    medians = map(statistics.median, zip(*rounds, strict=True))
    rows = [{"call": name, "time_us": time} for name, time in zip(cases, medians, strict=True)]
    print(json.dumps({"rows": rows}))
