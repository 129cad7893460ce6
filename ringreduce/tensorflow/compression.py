"""Horovod's compressors, which work on TensorFlow's tensors."""

from typing import Any

import tensorflow as tf

from ringreduce.core.tensors.compression import Cast, Compressor, for_arrays
from ringreduce.tensorflow import bridge


class _Cast(Cast):
    def _choices(self) -> type:
        return Compression

    def _is_wide(self, dtype: tf.DType) -> bool:
        return bool(dtype.is_floating and dtype.size > 2)

    def _dtype_named(self, name: str) -> tf.DType:
        return tf.as_dtype(name)

    def _converted(self, tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.cast(tensor, dtype)


class Compression:
    """The choices for a `compression` argument."""

    none = _Cast("none")
    fp16 = _Cast("fp16")
    bf16 = _Cast("bf16")


def array_compressor(compression: Any) -> Compressor:
    """A user's compressor runs eagerly, even for a graph."""
    return for_arrays(compression, bridge.tensor_of, bridge.array_of, bridge.eagerly)
