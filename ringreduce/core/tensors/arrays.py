"""Turns whatever a caller passes into an array, and the result back into the caller's type."""

import operator
import sys
from typing import Any, TypeAlias

import numpy as np

from ringreduce import _native
from ringreduce.core.tensors.devices import DLPACK_HOST, gpu_view, is_on_gpu, read_only_error

# This also stands for a CuPy array, which has the same interface.
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
_FRONT_ENDS = {"torch": "torch", "keras": "keras", "tensorflow": "tensorflow"} | dict.fromkeys(
    ["jax", "jaxlib", "optax"], "jax"
)


def front_end_of(thing: object) -> str | None:
    """The module to import for another framework's tensor or optimizer."""
    packages = (kind.__module__.partition(".")[0] for kind in type(thing).__mro__)
    return next((f"ringreduce.{_FRONT_ENDS[p]}" for p in packages if p in _FRONT_ENDS), None)


def view_of(tensor: object, what: str, in_place: bool) -> Array:
    """A NumPy or CuPy array with the tensor's values; in place, over the tensor's own memory."""
    array = _as_array(tensor, what, in_place)
    sendable(native_order(array.dtype), what)
    if in_place and isinstance(array, np.ndarray) and not array.flags.writeable:
        raise read_only_error(what)
    return array


def sendable(dtype: np.dtype[Any], what: str) -> None:
    if not _native.can_send(dtype):
        raise TypeError(
            f"{what} has dtype {dtype}, but collectives take bool, integer, float and complex "
            "data. For strings and objects, use broadcast_object or allgather_object."
        )


def native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def refuse_masked(tensor: object, what: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(tensor, masked.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost. Pass its .filled().")


def _as_array(tensor: Any, what: str, in_place: bool) -> Array:
    refuse_masked(tensor, what)
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    if is_on_gpu(tensor):
        view: Array = gpu_view(tensor, what, in_place)
        return view
    if hasattr(tensor, "__dlpack_device__"):
        if tensor.__dlpack_device__()[0] not in DLPACK_HOST:
            raise TypeError(f"{what} is neither in host memory nor on a CUDA GPU. Copy it to one.")
        try:
            return np.from_dlpack(tensor)
        except (BufferError, RuntimeError) as error:
            advice = f" For such tensors, use {name}." if (name := front_end_of(tensor)) else ""
            raise TypeError(f"NumPy cannot view {what}: {error}.{advice}") from error
    if not in_place:
        return np.asarray(tensor)
    if not isinstance(tensor, np.generic):
        try:
            return np.asarray(memoryview(tensor))
        except TypeError:
            pass
    raise TypeError(
        f"{what} is of type {type(tensor).__name__}, which cannot be changed in place. Pass an "
        "array, or use the form without the underscore."
    )


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name == "bfloat16"


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type to compute a float in: 16 bits are too few for sums, scales and squares."""
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def converted(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return the array C-contiguous and in `dtype`, without a copy if it is so already."""
    if not isinstance(array, np.ndarray | np.generic) and is_on_gpu(array):
        return array.astype(dtype, order="C", copy=False)
    result: Array | None = _native.convert_floats(array, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype=dtype, order="C") if result is None else result


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def overlapping(addresses: list[int], sizes: list[int]) -> list[int]:
    """The indices of the spans to take away so that none overlap."""
    ends = list(map(operator.add, addresses, sizes))
    # Usually none overlap, which this finds without a Python loop.
    if all(map(operator.le, sorted(ends), sorted(addresses)[1:])):
        return []
    indices, end = [], 0
    for start, index in sorted(zip(addresses, range(len(sizes)), strict=True)):
        if start < end:
            indices.append(index)
        else:
            end = ends[index]
    return indices


def like(tensor: object, result: Array) -> Any:
    if result.ndim == 0 and isinstance(tensor, np.generic):
        return result[()]
    if result.ndim == 0 and isinstance(tensor, int | float | complex):
        return result.item()
    return result
