"""Eager tensors and variables as NumPy or CuPy arrays, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.tensors import tensorflow_capsules
from ringreduce.core.tensors.arrays import Array, address_of
from ringreduce.core.tensors.devices import beside, gpu_view, is_on_gpu, wait_for_stream
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.variables import Spec
from ringreduce.training.wrapper import label_of

_ALIGNMENT = 64  # TensorFlow's kernels rely on this.
_WORTH_SHARING = 1 << 16  # bytes

# Operations in this context run eagerly, even while a graph is being built or run.
eagerly = tf.__internal__.eager_context.eager_mode


def array_of(tensor: tf.Tensor) -> Array:
    """Return a view, which must not be written to. DLPack waits for TensorFlow's stream."""
    view: Array = gpu_view(tensor, "the tensor", False) if is_on_gpu(tensor) else np.asarray(tensor)
    return view


def tensor_of(array: Gradient) -> Any:
    if isinstance(array, Rows):
        shape = tf.constant(array.shape, tf.int64)
        return tf.IndexedSlices(tensor_of(array.values), tensor_of(array.indices), shape)
    if is_on_gpu(array):
        return _from_gpu(array)
    array = np.asarray(array)
    exportable = array.flags.writeable and array.flags.c_contiguous and array.dtype.kind != "V"
    if array.nbytes >= _WORTH_SHARING and exportable and address_of(array) % _ALIGNMENT == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.convert_to_tensor(array)


def _from_gpu(array: Any) -> tf.Tensor:
    """Return a copy: TensorFlow frees memory once a kernel is queued, and CuPy would reuse it."""
    wait_for_stream(array)
    borrowed = tensorflow_capsules.tensor_over(array.__dlpack__(stream=-1))
    with tf.device(borrowed.device):
        own = tf.raw_ops.DeepCopy(x=borrowed)
    tf.experimental.dlpack.to_dlpack(own)  # This waits for the copy.
    return own


def gradient_of(tensor: Any, variable: Any) -> Gradient:
    if not isinstance(tensor, tf.IndexedSlices):
        return array_of(tf.convert_to_tensor(tensor))
    return rows_of(array_of(tf.cast(tensor.indices, tf.int64)), array_of(tensor.values), variable)


def rows_of(indices: Array, values: Array, variable: Any) -> Rows:
    if not is_on_gpu(indices):
        indices = beside(indices, values)
    return Rows(indices, values, tuple(variable.shape))


def densified(grad: Any) -> Any:
    return tf.convert_to_tensor(grad) if isinstance(grad, tf.IndexedSlices) else grad


def plain(variable: Any) -> Any:
    """Return the tf.Variable inside a Keras variable, and anything else as it is."""
    is_wrapped = hasattr(variable, "path") and hasattr(variable, "value")
    return variable.value if is_wrapped else variable


def key_of(variable: Any) -> int:
    return id(plain(variable))


def spec_of(variable: Any) -> Spec:
    dtype = np.dtype(tf.as_dtype(variable.dtype).as_numpy_dtype)
    return Spec(label_of(variable), tuple(variable.shape), dtype)


def read(variables: Sequence[Any]) -> list[Array]:
    with eagerly():
        return [array_of(tf.convert_to_tensor(plain(variable))) for variable in variables]


def write(variables: Sequence[Any], values: Sequence[Array]) -> None:
    with eagerly():
        for variable, value in zip(map(plain, variables), values, strict=True):
            variable.assign(tf.cast(tensor_of(value), variable.dtype))
