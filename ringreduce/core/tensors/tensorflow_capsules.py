"""DLPack with TensorFlow, which numbers only the GPUs that `set_visible_devices` has left it.

Its capsules carry those numbers, where everyone else's carry CUDA's.
"""

import ctypes
import sys
from typing import Any

_DEVICE_ID_OFFSET = 12  # in a DLTensor, after the data's address and the type of device
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_tensorflows(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("tensorflow.")


def is_on_any_gpu(tensor: Any) -> bool:
    """Before version 2.20, a tensor has no `__dlpack_device__` to ask."""
    return "GPU:" in getattr(tensor, "backing_device", "")


def is_on_cuda(tensor: Any) -> bool:
    return is_on_any_gpu(tensor) and sys.modules["tensorflow"].test.is_built_with_cuda()


def device_of(tensor: Any) -> int:
    return cuda_devices()[int(tensor.backing_device.rpartition(":")[2])]


def cuda_devices() -> list[int]:
    """CUDA's number for each of TensorFlow's."""
    config = sys.modules["tensorflow"].config
    return [
        int(gpu.name.rpartition(":")[2])
        for gpu in config.get_visible_devices("GPU")
        for _ in config.get_logical_device_configuration(gpu) or [None]
    ]


def capsule_of(tensor: Any) -> Any:
    """This waits for TensorFlow's stream. A tensor's `__dlpack__`, if any, takes none."""
    capsule = sys.modules["tensorflow"].experimental.dlpack.to_dlpack(tensor)
    device = _device_in(capsule)
    device.value = cuda_devices()[device.value]
    return capsule


def tensor_over(capsule: Any) -> Any:
    device = _device_in(capsule)
    device.value = cuda_devices().index(device.value)
    return sys.modules["tensorflow"].experimental.dlpack.from_dlpack(capsule)


def _device_in(capsule: Any) -> ctypes.c_int32:
    return ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + _DEVICE_ID_OFFSET)
