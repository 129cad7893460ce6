"""Horovod's compressors, which work on torch tensors."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ringreduce.core import compression as of_arrays
from ringreduce.core.arrays import Array
from ringreduce.torch import bridge


class Compressor(Protocol):
    """What `compress` returns is reduced, then passed to `decompress`."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...
    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class _Cast:
    _dtype: torch.dtype | None

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]:
        if self._dtype is None or not tensor.is_floating_point() or tensor.element_size() <= 2:
            return tensor, None
        return tensor.to(self._dtype), tensor.dtype

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor:
        return tensor if context is None else tensor.to(context)


class Compression:
    """The choices for a `compression` argument."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)


# Each choice for arrays, and the same for tensors.
CASTS = [
    (getattr(of_arrays.Compression, name), getattr(Compression, name))
    for name in ("none", "fp16", "bf16")
]


@dataclass(frozen=True)
class _OnArrays:
    """In host memory."""

    compressor: Compressor

    def compress(self, array: Array, /) -> tuple[Array, Any]:
        tensor, context = self.compressor.compress(bridge.tensor_of(array))
        return bridge.host_array_of(tensor), context

    def decompress(self, array: Array, context: Any, /) -> Array:
        return bridge.host_array_of(self.compressor.decompress(bridge.tensor_of(array), context))


def for_arrays(compression: Compressor) -> of_arrays.Compressor:
    ours = (on_arrays for on_arrays, on_tensors in CASTS if compression == on_tensors)
    return next(ours, _OnArrays(compression))
