"""A dict or a list of parameters, and gradients to match, as flat lists."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ringreduce.core.arrays import Array, is_float, refuse_masked

Arrays: TypeAlias = Mapping[Any, Any] | Sequence[Any]


class Parameters:
    """The arrays are in an order that does not depend on how a rank built its dict."""

    def __init__(self, params: Arrays) -> None:
        self._is_dict = isinstance(params, Mapping)
        if isinstance(params, Mapping):
            self.keys = sorted(params, key=str)
        elif isinstance(params, list | tuple):
            self.keys = list(range(len(params)))
        else:
            raise TypeError(
                f"params must be a dict or a list of arrays, not {type(params).__name__}"
            )
        self.arrays: list[Array] = [params[key] for key in self.keys]
        for key, array in zip(self.keys, self.arrays, strict=True):
            if isinstance(array, np.generic) or not hasattr(array, "flags"):
                raise TypeError(
                    f"parameter {key!r} is of type {type(array).__name__}, which cannot be updated "
                    "in place. Make it a NumPy array."
                )
            if not getattr(array.flags, "writeable", True):  # CuPy has no such flag
                raise ValueError(f"parameter {key!r} is read-only. Pass a copy.")

    def summary(self) -> str:
        """Differs between ranks whose parameters have different names."""
        names = zlib.crc32(ascii(list(map(str, self.keys))).encode())
        return f"{len(self.keys)} parameters (checksum of their names: {names:08x})"

    def match(self, grads: Arrays) -> list[Array | None]:
        """Each parameter's gradient, in the parameter's dtype, or None if it has none."""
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
        return list(map(_matched, self.keys, self.arrays, entries))

    def pack(self, grads: list[Array | None]) -> Arrays:
        """The inverse of `match`. A dict leaves out the parameters that have no gradient."""
        if self._is_dict:
            return {k: grad for k, grad in zip(self.keys, grads, strict=True) if grad is not None}
        return grads


def _matched(key: object, param: Array, entry: Any) -> Array | None:
    if entry is None:
        return None
    grad: Array = entry
    if type(entry) is not type(param):
        refuse_masked(entry, f"the gradient of parameter {key!r}")
        grad = np.asarray(entry)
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
