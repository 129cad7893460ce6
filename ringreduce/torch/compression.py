"""Horovod's compressors, which work on torch tensors."""

from typing import Any

import torch
from torch import Tensor

from ringreduce.core.tensors.compression import Cast, Compressor, for_arrays
from ringreduce.torch import bridge


class _Cast(Cast):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Optimizers that were pickled in format 1 hold the dtype."""
        names = {None: "none", torch.float16: "fp16", torch.bfloat16: "bf16"}
        vars(self)["_name"] = names[state["_dtype"]]

    def _choices(self) -> type:
        return Compression

    def _is_wide(self, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype.itemsize > 2

    def _dtype_named(self, name: str) -> Any:
        return getattr(torch, name)

    def _converted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype)


class Compression:
    """The choices for a `compression` argument."""

    none: Any = _Cast("none")
    fp16: Any = _Cast("fp16")
    bf16: Any = _Cast("bf16")


def array_compressor(compression: Any) -> Compressor:
    return for_arrays(compression, bridge.tensor_of, bridge.array_of)
