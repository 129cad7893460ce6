"""Turns whatever a caller passes into a NumPy array, and the result back into its like."""

import sys
from typing import Any, TypeAlias

import numpy as np

from ringreduce import _native

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost


def view_of(tensor: object, what: str, in_place: bool) -> Array:
    """A NumPy array of numbers with the tensor's values; in place, over the tensor's own memory."""
    array = _as_array(tensor, what, in_place)
    if not _native.can_send(native_order(array.dtype)):
        raise TypeError(
            f"{what} has dtype {array.dtype}, but collectives take bool, integer, float and "
            "complex data. For strings and objects, use broadcast_object or allgather_object."
        )
    if in_place and not array.flags.writeable:
        raise ValueError(
            f"{what} is read-only, so the result cannot be written in place. Pass a copy, or use "
            "the form without the underscore."
        )
    return array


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
    if hasattr(tensor, "__dlpack_device__"):
        if tensor.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
            raise TypeError(f"{what} is not in host memory. Copy it to the CPU first.")
        return np.from_dlpack(tensor)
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
    """C-contiguous and of `dtype`: the array itself if it is so already."""
    result: Array | None = _native.convert_floats(array, dtype)
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype=dtype, order="C") if result is None else result


def like(tensor: object, result: Array) -> Any:
    if result.ndim == 0 and isinstance(tensor, np.generic):
        return result[()]
    if result.ndim == 0 and isinstance(tensor, int | float | complex):
        return result.item()
    return result
