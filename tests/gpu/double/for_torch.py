"""Makes ringreduce take torch's CPU tensors for CUDA tensors on the double.

Torch computes at once, so its stream runs whatever is queued there at once too. A result that
ringreduce hands to any other stream is still missing when torch reads it.
"""

from types import SimpleNamespace

import cupy
import torch

from ringreduce import _native
from ringreduce.torch import bridge, internals

from . import arrays, memory, streams


class _TorchStream(streams.Stream):
    def _enqueue(self, steps=lambda: None, after=()):
        task = super()._enqueue(steps, after)
        task.finish()
        return task


def install():
    stream, device = _TorchStream(non_blocking=True), streams.getDevice()

    def from_capsule(tensor):
        dtype = bridge.numpy_dtype(tensor.dtype)
        host = _native.array_over(tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor)
        return arrays.over(host, device)

    def to_torch(array):
        assert streams.get_current_stream() is stream
        return bridge.tensor_of(array._host.copy())

    memory.shared_with_framework = True
    bridge.is_cuda = lambda tensor: True
    bridge.dlpack = SimpleNamespace(from_dlpack=to_torch)
    internals.to_dlpack = lambda tensor: tensor
    cupy.from_dlpack = from_capsule
    torch.cuda.current_stream = lambda _: SimpleNamespace(
        device_index=device, cuda_stream=stream.ptr
    )
