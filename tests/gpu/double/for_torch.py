"""Makes ringreduce take torch's CPU tensors for CUDA tensors on the double.

Torch computes at once, so its stream runs whatever is queued there at once too. A result that
ringreduce hands to any other stream is still missing when torch reads it.
"""

import cupy
import torch

from ringreduce import _native
from ringreduce.torch import bridge, internals, on_cuda

from . import arrays, memory, streams

current = None  # A test may set another stream here, as torch.cuda.stream would.


class _TorchStream(streams.Stream):
    def _enqueue(self, steps=lambda: None, after=(), uses=()):
        task = super()._enqueue(steps, after, uses)
        task.run()
        return task


def install():
    global current
    current = stream = _TorchStream(non_blocking=True)
    device = streams.getDevice()

    def from_capsule(tensor):
        dtype = bridge.numpy_dtype(tensor.dtype)
        host = _native.array_over(tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor)
        return arrays.over(host, device, stream)

    def new_storage(size, device, handle):
        block = memory.Block(
            memory.frameworks_pool, max(size, 1), device, streams.stream_at(handle)
        )
        return torch.frombuffer(block.as_buffer(), dtype=torch.uint8).untyped_storage()

    memory.shared_with_framework = True
    bridge.is_cuda = lambda tensor: True
    on_cuda.device_of = lambda tensor: device
    on_cuda._new_storage = new_storage
    internals.to_dlpack = lambda tensor: tensor
    internals.current_stream = lambda device: current.ptr
    cupy.from_dlpack = from_capsule
