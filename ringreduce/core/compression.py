"""Ways to make a reduction's data smaller while it travels."""

from typing import Any, Protocol

import numpy as np

from ringreduce.core.arrays import Array, converted


class Compressor(Protocol):
    """Horovod's interface. What `compress` returns is reduced, then passed to `decompress`."""

    def compress(self, tensor: Array, /) -> tuple[Array, Any]: ...
    def decompress(self, tensor: Array, context: Any, /) -> Array: ...


class _Cast:
    """Sends real floats of more than 16 bits as `dtype`, and anything else as it is."""

    def __init__(self, name: str, dtype: str | None) -> None:
        self._name = name
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Compression.{self._name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (Compression, self._name)

    def compress(self, tensor: Array, /) -> tuple[Array, Any]:
        if dtype := cast_dtype(self, tensor.dtype):
            return converted(tensor, dtype_named(dtype)), tensor.dtype
        return tensor, None

    def decompress(self, tensor: Array, context: Any, /) -> Array:
        return tensor if context is None else converted(tensor, context)


class Compression:
    """The choices for a `compression` argument."""

    none: Compressor = _Cast("none", None)
    fp16: Compressor = _Cast("fp16", "float16")
    bf16: Compressor = _Cast("bf16", "bfloat16")


def is_cast(compression: Compressor) -> bool:
    return isinstance(compression, _Cast)


def cast_dtype(compression: Compressor, dtype: np.dtype[Any]) -> str | None:
    """The dtype in which one of our own choices sends `dtype`, if that is another."""
    narrows = dtype.kind == "f" and dtype.itemsize > 2
    return compression.dtype if narrows and isinstance(compression, _Cast) else None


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
