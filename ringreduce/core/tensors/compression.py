"""Ways to make a reduction's data smaller while it travels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ringreduce.core.tensors.arrays import Array, converted

_SENT_AS = {"none": None, "fp16": "float16", "bf16": "bfloat16"}


class Compressor(Protocol):
    """Horovod's interface. What `compress` returns is reduced, then passed to `decompress`."""

    def compress(self, tensor: Array, /) -> tuple[Array, Any]: ...
    def decompress(self, tensor: Array, context: Any, /) -> Array: ...


@dataclass(frozen=True, repr=False)
class Cast:
    """Sends real floats of more than 16 bits as 16, and anything else as it is.

    A front end's subclass does the same for that framework's tensors.
    """

    _name: str

    def __repr__(self) -> str:
        return f"Compression.{self._name}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle to the same object, since the built-in compressors are compared by identity."""
        return getattr, (self._choices(), self._name)

    def compress(self, tensor: Any, /) -> tuple[Any, Any]:
        if (dtype := _SENT_AS[self._name]) and self._is_wide(tensor.dtype):
            return self._converted(tensor, self._dtype_named(dtype)), tensor.dtype
        return tensor, None

    def decompress(self, tensor: Any, context: Any, /) -> Any:
        return tensor if context is None else self._converted(tensor, context)

    def _choices(self) -> type:
        return Compression

    def _is_wide(self, dtype: Any) -> bool:
        return bool(dtype.kind == "f" and dtype.itemsize > 2)

    def _dtype_named(self, name: str) -> Any:
        return dtype_named(name)

    def _converted(self, tensor: Any, dtype: Any) -> Any:
        return converted(tensor, dtype)


class Compression:
    """The choices for a `compression` argument.

    `fp16` turns values beyond 65504 into infinity. Any object with `compress(array) -> (array,
    context)` and `decompress(array, context)` works too.
    """

    none: Compressor = Cast("none")
    fp16: Compressor = Cast("fp16")
    bf16: Compressor = Cast("bf16")


@dataclass(frozen=True)
class _OnArrays:
    """A user's compressor, which expects a framework's tensors."""

    compressor: Any
    tensor_of: Callable[[Array], Any]
    array_of: Callable[[Any], Array]
    scope: Callable[[], AbstractContextManager[object]]

    def compress(self, array: Array, /) -> tuple[Array, Any]:
        with self.scope():
            tensor, context = self.compressor.compress(self.tensor_of(array))
            return self.array_of(tensor), context

    def decompress(self, array: Array, context: Any, /) -> Array:
        with self.scope():
            return self.array_of(self.compressor.decompress(self.tensor_of(array), context))


def for_arrays(
    compression: Any,
    tensor_of: Callable[[Array], Any],
    array_of: Callable[[Any], Array],
    scope: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Compressor:
    """Adapt a compressor that a front end was given, so that it works on the core's arrays."""
    if isinstance(compression, Cast):
        ours: Compressor = getattr(Compression, compression._name)
        return ours
    return _OnArrays(checked_compressor(compression), tensor_of, array_of, scope)


def is_cast(compression: Compressor) -> bool:
    return type(compression) is Cast


def cast_dtype(compression: Compressor, dtype: np.dtype[Any]) -> str | None:
    """Return the dtype to which a built-in compressor converts `dtype`, or else None."""
    if type(compression) is Cast and compression._is_wide(dtype):
        return _SENT_AS[compression._name]
    return None


def checked_compressor(compression: Any) -> Compressor:
    if not all(callable(getattr(compression, m, None)) for m in ("compress", "decompress")):
        raise TypeError(
            "compression must be Compression.none, .fp16, .bf16 or an object with compress and "
            f"decompress, not {compression!r}"
        )
    compressor: Compressor = compression
    return compressor


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
        except ImportError:
            raise ImportError("bfloat16 needs ml_dtypes. Run `pip install ml_dtypes`.") from None
    return np.dtype(name)
