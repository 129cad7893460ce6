"""Horovod's compressors, which work on torch tensors."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    """What `compress` returns is reduced, then passed to `decompress`."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...
    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class _Cast:
    dtype: torch.dtype | None

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]:
        if self.dtype is None or not tensor.is_floating_point() or tensor.element_size() <= 2:
            return tensor, None
        return tensor.to(self.dtype), tensor.dtype

    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor:
        return tensor if context is None else tensor.to(context)


class Compression:
    """The choices for a `compression` argument."""

    none: Compressor = _Cast(None)
    fp16: Compressor = _Cast(torch.float16)
    bf16: Compressor = _Cast(torch.bfloat16)
