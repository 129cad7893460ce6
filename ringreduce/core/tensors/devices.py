"""Tells GPU tensors from others, without loading CuPy unless there is one."""

import importlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from ringreduce.core.tensors import tensorflow_capsules

DLPACK_HOST = (1, 3)  # kDLCPU and kDLCUDAHost
_DLPACK_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
# Their tensors are immutable, and may share memory.
_READ_ONLY_FRAMEWORKS = ("jax", "jaxlib", "tensorflow")


class _LazyCuda:
    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = getattr(importlib.import_module("ringreduce.core.tensors.cuda"), name)
        return vars(self)[name]


# This stands for the module, which imports CuPy, until one of its names is used.
if TYPE_CHECKING:
    from ringreduce.core.tensors import cuda as cuda
else:
    cuda = _LazyCuda()


def is_on_gpu(tensor: Any) -> bool:
    """Only a CUDA GPU counts."""
    if type(tensor) is np.ndarray:
        return False
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(tensor, cupy.ndarray):  # This is quicker than DLPack, which calls CUDA.
        return True
    if tensorflow_capsules.is_tensorflows(tensor):
        return tensorflow_capsules.is_on_cuda(tensor)
    try:
        return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in _DLPACK_GPU
    except BufferError:  # It is on a device that DLPack has no number for, or on several.
        return False


def gpu_view(tensor: Any, what: str, in_place: bool) -> Any:
    """A CuPy array over the tensor's memory."""
    if in_place and type(tensor).__module__.partition(".")[0] in _READ_ONLY_FRAMEWORKS:
        raise read_only_error(what)
    return cuda.view_of(tensor, what)


def read_only_error(what: str) -> ValueError:
    return ValueError(
        f"{what} is read-only, so the result cannot be written in place. Pass a copy, or use the "
        "form without the underscore."
    )


def to_host(array: Any) -> Any:
    return gpu_view(array, "the array", False).get() if is_on_gpu(array) else array


def beside(array: Any, other: Any) -> Any:
    """Copy a NumPy array to the GPU of `other`, if that is on one."""
    if not is_on_gpu(other):
        return array
    with cuda.on_device(cuda.device_of(other)):
        return cuda.from_host(array)


def on_gpu_of(arrays: Iterable[Any]) -> AbstractContextManager[None]:
    """Select the arrays' GPU for a block, since another framework's threads have selected none."""
    if (array := next(filter(is_on_gpu, arrays), None)) is None:
        return nullcontext()
    return cuda.on_device(cuda.device_of(array))


def wait_for_stream(tensor: Any) -> None:
    """Let CuPy finish with another framework's tensor; that framework would not wait for it."""
    with cuda.on_device(cuda.device_of(tensor)):
        cuda.current_stream().synchronize()


def choose_gpu(local_rank: int) -> None:
    """In a program that has imported CuPy, give each rank of a host its own GPU."""
    if local_rank and sys.modules.get("cupy"):
        cuda.make_default(local_rank)
