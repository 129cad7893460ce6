"""Horovod's compressors, which work on TensorFlow's tensors."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from ringreduce.core import compression as for_arrays
from ringreduce.core.arrays import Array
from ringreduce.tensorflow import bridge


@dataclass(frozen=True)
class _Cast:
    dtype: tf.DType | None
    for_arrays: for_arrays.Compressor

    def compress(self, tensor: tf.Tensor, /) -> tuple[tf.Tensor, Any]:
        if self.dtype is None or not tensor.dtype.is_floating or tensor.dtype.size <= 2:
            return tensor, None
        return tf.cast(tensor, self.dtype), tensor.dtype

    def decompress(self, tensor: tf.Tensor, context: Any, /) -> tf.Tensor:
        return tensor if context is None else tf.cast(tensor, context)


class Compression:
    """The choices for a `compression` argument."""

    none = _Cast(None, for_arrays.Compression.none)
    fp16 = _Cast(tf.float16, for_arrays.Compression.fp16)
    bf16 = _Cast(tf.bfloat16, for_arrays.Compression.bf16)


@dataclass(frozen=True)
class _OnArrays:
    """A user's compressor. It runs eagerly, even for a graph."""

    compressor: Any

    def compress(self, array: Array, /) -> tuple[Array, Any]:
        with bridge.eagerly():
            tensor, context = self.compressor.compress(bridge.tensor_of(array))
            return bridge.array_of(tensor), context

    def decompress(self, array: Array, context: Any, /) -> Array:
        with bridge.eagerly():
            return bridge.array_of(self.compressor.decompress(bridge.tensor_of(array), context))


def array_compressor(compression: Any) -> for_arrays.Compressor:
    if isinstance(compression, _Cast):
        return compression.for_arrays
    checked = for_arrays.checked_compressor(compression)
    return checked if for_arrays.is_cast(checked) else _OnArrays(checked)
