"""A dict or a list of parameters, and gradients to match, as flat lists."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ringreduce.core.tensors.arrays import Array, front_end_of, is_float, refuse_masked
from ringreduce.core.tensors.devices import beside, gpu_view, is_on_gpu, wait_for_stream
from ringreduce.training.gradients.rows import Gradient, Rows

Arrays: TypeAlias = Mapping[Any, Any] | Sequence[Any]


class Parameters:
    """The arrays are in an order that does not depend on how a rank built its dict."""

    def __init__(self, params: Arrays, written: bool = True) -> None:
        self._is_dict = isinstance(params, Mapping)
        if isinstance(params, Mapping):
            self.keys = sorted(params, key=str)
        elif isinstance(params, list | tuple):
            self.keys = list(range(len(params)))
        else:
            raise TypeError(
                f"params must be a dict or a list of arrays, not {type(params).__name__}"
            )
        self._borrowed: Array | None = None  # This is set if another framework's tensor is in use.
        self.arrays: list[Array] = [params[key] for key in self.keys]
        for index, (key, array) in enumerate(zip(self.keys, self.arrays, strict=True)):
            if type(array) is not np.ndarray and is_on_gpu(array):
                self.arrays[index] = self._view(array, f"parameter {key!r}", in_place=written)
                continue
            if isinstance(array, np.generic) or not hasattr(array, "flags"):
                other = front_end_of(array)
                raise TypeError(
                    f"parameter {key!r} is of type {type(array).__name__}, which cannot be updated "
                    f"in place. {f'Use {other}' if other else 'Make it a NumPy or CuPy array'}."
                )
            if written and not array.flags.writeable:
                raise ValueError(f"parameter {key!r} is read-only. Pass a copy.")

    def _view(self, tensor: Any, what: str, in_place: bool) -> Array:
        view: Array = gpu_view(tensor, what, in_place)
        if view is not tensor:
            self._borrowed = view
        return view

    def give_back(self) -> None:
        """Wait for GPU work on another framework's tensors, before the program uses them again."""
        if self._borrowed is not None:
            wait_for_stream(self._borrowed)

    def summary(self) -> str:
        """Describe the parameters in a text that differs between ranks if their names do."""
        names = zlib.crc32(ascii(list(map(str, self.keys))).encode())
        return f"{len(self.keys)} parameters (checksum of their names: {names:08x})"

    def match(self, grads: Arrays) -> list[Any]:
        """Return each parameter's gradient in the parameter's dtype, or None if it has none."""
        entries: Iterable[Any]
        if self._is_dict and isinstance(grads, Mapping):
            if unknown := grads.keys() - set(self.keys):
                raise ValueError(
                    f"there is a gradient for {min(unknown, key=str)!r}, but no such parameter. "
                    "Use the keys of the optimizer's params."
                )
            entries = map(grads.get, self.keys)
        elif not self._is_dict and isinstance(grads, list | tuple):
            if len(grads) != len(self.keys):
                raise ValueError(
                    f"there are {len(grads)} gradients for {len(self.keys)} parameters. Pass None "
                    "for a parameter that has no gradient."
                )
            entries = grads
        else:
            expected = "dict" if self._is_dict else "list"
            raise TypeError(f"grads must be a {expected}, as params is, not {type(grads).__name__}")
        return list(map(self._matched, self.keys, self.arrays, entries))

    def _matched(self, key: object, param: Array, entry: Any) -> Gradient | None:
        if entry is None:
            return None
        if type(entry) not in (type(param), Rows):
            what = f"the gradient of parameter {key!r}"
            refuse_masked(entry, what)
            if is_on_gpu(entry) != is_on_gpu(param):
                here, there = ("GPU", "CPU") if is_on_gpu(entry) else ("CPU", "GPU")
                raise TypeError(
                    f"{what} is on the {here}, but the parameter is on the {there}. Move one."
                )
            entry = self._view(entry, what, False) if is_on_gpu(entry) else np.asarray(entry)
        return _in_dtype_of(param, entry, key)

    def in_own_dtypes(self, grads: Iterable[Gradient | None]) -> list[Gradient | None]:
        with np.errstate(all="ignore"):
            return [
                None if grad is None else grad.astype(param.dtype, copy=False)
                for param, grad in zip(self.arrays, grads, strict=True)
            ]

    def pack(self, grads: list[Gradient | None]) -> Arrays:
        """The inverse of `match`. A dict leaves out the parameters that have no gradient."""
        if self._is_dict:
            return {k: grad for k, grad in zip(self.keys, grads, strict=True) if grad is not None}
        return grads


def stand_in(shape: tuple[int, ...], dtype: np.dtype[Any], neighbour: object) -> Array:
    """Return an array of this shape and dtype on `neighbour`'s device, which takes no memory."""
    return np.broadcast_to(beside(np.zeros((), dtype), neighbour), shape)


def _in_dtype_of(param: Array, grad: Gradient, key: object) -> Gradient:
    if grad.shape != param.shape:
        raise ValueError(
            f"the gradient of parameter {key!r} has shape {grad.shape}, but the parameter has "
            f"{param.shape}"
        )
    if not is_float(param.dtype):
        raise TypeError(
            f"parameter {key!r} has dtype {param.dtype}, which cannot be trained. Convert it to a "
            "float type, or give it no gradient."
        )
    if grad.dtype == param.dtype:
        return grad
    loses_imaginary_part = grad.dtype.kind == "c" and param.dtype.kind != "c"
    if loses_imaginary_part or not (is_float(grad.dtype) or grad.dtype.kind in "iu"):
        raise TypeError(
            f"the gradient of parameter {key!r} has dtype {grad.dtype}, which does not convert to "
            f"the parameter's {param.dtype}"
        )
    return grad.astype(param.dtype)
