"""Eager tensors and variables as NumPy or CuPy arrays, and back."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.groups.world import is_initialized, local_rank
from ringreduce.core.notices import logger
from ringreduce.core.tensors import tensorflow_capsules
from ringreduce.core.tensors.arrays import Array, address_of
from ringreduce.core.tensors.devices import (
    beside,
    cuda,
    gpu_view,
    is_on_gpu,
    on_gpu_of,
    wait_for_stream,
)
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.variables import Spec
from ringreduce.training.wrapper import label_of

_ALIGNMENT = 64  # TensorFlow's kernels rely on this.
_WORTH_SHARING = 1 << 16  # bytes

# Operations in this context run eagerly, even while a graph is being built or run.
eagerly = tf.__internal__.eager_context.eager_mode


def array_of(tensor: tf.Tensor) -> Array:
    """Return a view, which must not be written to. DLPack waits for TensorFlow's stream."""
    if is_on_gpu(tensor):
        view: Array = gpu_view(tensor, "the tensor", False)
        return view
    if tensorflow_capsules.is_on_any_gpu(tensor):
        notice_host_route("This TensorFlow is not built for CUDA")
    return np.asarray(tensor)


@functools.cache
def notice_host_route(cause: str) -> None:
    if not is_initialized() or local_rank() == 0:
        logger.warning("%s, so its GPU tensors go through host memory, which is slower.", cause)


@contextmanager
def working_on(arrays: Sequence[Array]) -> Iterator[None]:
    """New GPU arrays take TensorFlow's memory in this context, since it may have all there is."""
    if (first := next(filter(is_on_gpu, arrays), None)) is None:
        yield
        return
    with on_gpu_of([first]), cuda.allocating_with(_allocate):
        try:
            yield
        finally:  # TensorFlow may reuse the arrays' memory as soon as they are dropped.
            wait_for_stream(first)


def _allocate(size: int) -> Any:
    number = tensorflow_capsules.cuda_devices().index(cuda.current_device())
    # On a GPU this operation takes no type of one byte, and no extent beyond 32 bits.
    with eagerly(), tf.device(f"/GPU:{number}"):
        view = array_of(tf.raw_ops.Empty(shape=[1 + size // 256, 64], dtype=tf.float32))
    return cuda.lent_until_idle(address_of(view), size, view)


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
