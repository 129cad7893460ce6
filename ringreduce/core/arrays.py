"""Turns whatever a caller passes into the plain arrays that the engine takes, and back."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ringreduce import _native
from ringreduce.core.ops import Average, ReduceOp

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost


def _view_of(tensor: object, what: str, in_place: bool) -> Array:
    """A NumPy array of numbers with the tensor's values; in place, over the tensor's own memory."""
    array = _as_array(tensor, what, in_place)
    if not _native.can_send(_native_order(array.dtype)):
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


def _native_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _as_array(tensor: Any, what: str, in_place: bool) -> Array:
    masked = sys.modules.get("numpy.ma")
    if masked and isinstance(tensor, masked.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost. Pass its .filled().")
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


def _reduced_dtype(dtype: np.dtype[Any], op: ReduceOp, what: str, in_place: bool) -> np.dtype[Any]:
    if op is Average and dtype.kind in "iu":
        if in_place:
            raise TypeError(
                f"{what} has dtype {dtype}, which cannot hold an average. Pass op=ringreduce.Sum, "
                "or use the form without the underscore, which returns float64."
            )
        return np.dtype(np.float64)
    if not _native.can_reduce(dtype, op):
        usable = " and ".join(other.name for other in ReduceOp if _native.can_reduce(dtype, other))
        raise TypeError(
            f"{what} has dtype {dtype}, which takes only the ops {usable}, not {op.name}. Pass one "
            "of those, or convert it with astype."
        )
    return dtype


class Staged:
    """The tensors of one call, as plain arrays. Only those that are not plain get copied."""

    def __init__(
        self, tensors: Any, *, grouped: bool, in_place: bool, op: ReduceOp | None = None
    ) -> None:
        if grouped and not isinstance(tensors, Sequence):
            raise TypeError(f"tensors must be a list of arrays, not {type(tensors).__name__}")
        self._tensors = list(tensors) if grouped else [tensors]
        self._grouped = grouped
        self._in_place = in_place
        self._views: list[Array] = []
        self.arrays: list[Array] = []
        averaged_integers: dict[str, list[int]] = {}
        for index, tensor in enumerate(self._tensors):
            what = f"tensor {index}" if grouped else "the tensor"
            view = _view_of(tensor, what, in_place)
            own = _native_order(view.dtype)
            sent = own if op is None else _reduced_dtype(own, op, what, in_place)
            if sent != own:
                averaged_integers.setdefault(own.name, []).append(index)
            self._views.append(view)
            self.arrays.append(np.asarray(view, dtype=sent, order="C"))
        if in_place:
            self._copy_overlapping()
        # What conversion would hide from the comparison between ranks.
        self.detail = "; ".join(
            f"converted from {dtype}" + (f": tensors {indices}" if len(self.arrays) > 1 else "")
            for dtype, indices in averaged_integers.items()
        )

    def _copy_overlapping(self) -> None:
        """Otherwise the ring would read what it has already written for another tensor."""
        end = 0
        for start, index in sorted((a.ctypes.data, i) for i, a in enumerate(self.arrays)):
            if start < end:
                self.arrays[index] = self.arrays[index].copy()
            else:
                end = start + self.arrays[index].nbytes

    def deliver(self, results: list[Array]) -> Any:
        """Give the results back in the form that the tensors came in."""
        if self._in_place:
            for view, result in zip(self._views, results, strict=True):
                if result is not view:
                    view[...] = result
            delivered = self._tensors
        else:
            delivered = list(map(_like, self._tensors, results))
        return delivered if self._grouped else delivered[0]


def _like(tensor: object, result: Array) -> Any:
    if result.ndim == 0 and isinstance(tensor, np.generic):
        return result[()]
    if result.ndim == 0 and isinstance(tensor, int | float | complex):
        return result.item()
    return result
