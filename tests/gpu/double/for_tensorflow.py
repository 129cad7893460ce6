"""Makes TensorFlow's CPU tensors pass for GPU tensors on the double.

They have no `__dlpack_device__`, as before version 2.20. TensorFlow knows nothing of CuPy's
streams, so it reads whatever is in an array's memory when it takes it.
"""

import ctypes
import math

import cupy
import numpy as np
import tensorflow as tf

from ringreduce import _native

from . import arrays, memory, streams

_BFLOAT, _KINDS = 4, {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
    )


def _tensor_in(capsule):
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.argtypes = [ctypes.py_object, ctypes.c_char_p]
    pointer_in.restype = ctypes.POINTER(_Tensor)
    return pointer_in(capsule, b"dltensor").contents


def install():
    """As after Horovod's `set_visible_devices`, this rank's GPU is TensorFlow's number 0."""
    device = streams.getDevice()
    gpu = tf.config.PhysicalDevice(f"/physical_device:GPU:{device}", "GPU")
    export, to_tensorflow = arrays.ndarray.__dlpack__, tf.experimental.dlpack.from_dlpack

    def from_capsule(capsule):
        tensor = _tensor_in(capsule)
        name = "bfloat16" if tensor.code == _BFLOAT else f"{_KINDS[tensor.code]}{tensor.bits // 8}"
        layout = (tuple(each[: tensor.ndim]) for each in (tensor.shape, tensor.strides))
        host = _native.array_over(tensor.data or 0, np.dtype(name), *layout, capsule)
        return arrays.over(host, tensor.device_id, None)

    def to_capsule(self, *, stream=None):
        if stream != -1:
            return export(self, stream=stream)
        is_bfloat = self.dtype.kind == "V"  # which NumPy does not export
        capsule = self._host.view(np.uint16 if is_bfloat else self.dtype).__dlpack__()
        if is_bfloat:
            _tensor_in(capsule).code = _BFLOAT
        _tensor_in(capsule).device_id = self.data.device_id
        return capsule

    def from_dlpack(capsule):
        assert _tensor_in(capsule).device_id == 0
        return to_tensorflow(capsule)

    def empty(shape, dtype):
        assert dtype in (tf.float32, tf.float64, tf.float16, tf.int64), "a GPU has no such kernel"
        block = memory.Block(memory.frameworks_pool, math.prod(shape) * dtype.size, device, None)
        host = np.frombuffer(block.as_buffer(), dtype.as_numpy_dtype)
        return to_tensorflow(host.__dlpack__())

    memory.shared_with_framework = True
    cupy.from_dlpack = from_capsule
    arrays.ndarray.__dlpack__ = to_capsule
    tf.experimental.dlpack.from_dlpack = from_dlpack
    tf.raw_ops.Empty = empty
    tf.test.is_built_with_cuda = lambda: True
    tf.__internal__.EagerTensor.backing_device = "/job:localhost/replica:0/task:0/device:GPU:0"
    del tf.__internal__.EagerTensor.__base__.__dlpack_device__
    tf.config.get_visible_devices = lambda kind=None: [gpu]
    tf.config.get_logical_device_configuration = lambda _: None
    streams.setDevice(0)  # CuPy is imported only after init()
