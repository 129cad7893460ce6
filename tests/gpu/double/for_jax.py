"""Makes JAX's CPU arrays, and the buffers of its callbacks, pass for GPU arrays on the double.

XLA waits for its own stream alone, so a result that is queued on any other is still missing. JAX
may queue a read of an array that it has borrowed, up to the moment that it drops it.
"""

import weakref
from types import SimpleNamespace

import cupy
import jax
import numpy as np

from ringreduce.jax import bridge

from . import arrays, memory, streams


class _Buffer:
    def __init__(self, buffer, device):
        self._buffer, self._device = buffer, device

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._buffer)

    def __dlpack_device__(self):
        return 2, self._device


def install():
    stream, device = streams.Stream(non_blocking=True), streams.getDevice()
    buffer_callback = bridge.buffer_callback

    def on_stream(callback, *arguments, **options):
        def call(_, *buffers):
            context = SimpleNamespace(stream=stream.ptr)
            callback(context, *jax.tree.map(lambda each: _Buffer(each, device), buffers))
            streams.setDevice(device)
            stream.synchronize()

        return buffer_callback(call, *arguments, **options)

    def to_jax(array):
        borrowed = array.__dlpack__(stream=stream.ptr)
        stream._enqueue().run()
        result = jax.numpy.array(borrowed._host.copy())
        weakref.finalize(result, lambda: stream._enqueue(uses=[borrowed._usage])).atexit = False
        return result

    def to_cupy(array):
        streams.get_current_stream().wait_event(stream.record(streams.Event()))
        return arrays.over(np.asarray(array), device, stream)

    memory.shared_with_framework = True
    cupy.from_dlpack = to_cupy
    bridge.buffer_callback = on_stream
    jax.dlpack.from_dlpack = to_jax
    type(jax.numpy.zeros(1)).__dlpack_device__ = lambda _: (2, device)
    streams.setDevice(0)  # CuPy is imported only after init()
