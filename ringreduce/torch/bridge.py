"""Torch tensors as NumPy or CuPy arrays over the same memory, and back."""

import functools
import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringreduce import _native
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import dtype_named
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.torch import on_cuda
from ringreduce.training.gradients.rows import Rows

_ON_THE_CPU = nullcontext()
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")


def is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda


def stream_of(tensors: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Return a context in which CuPy uses torch's stream and memory."""
    for tensor in filter(is_cuda, tensors):
        return on_cuda.on_current_stream(on_cuda.device_of(tensor))
    return _ON_THE_CPU


def working_on(arrays: Sequence[Any]) -> AbstractContextManager[object]:
    """Do as `stream_of` does, for the tensors' arrays."""
    for array in filter(is_on_gpu, arrays):
        return on_cuda.on_current_stream(array.data.device_id)
    return _ON_THE_CPU


def checked(tensor: object, what: str, in_place: bool) -> Tensor:
    """Return the tensor in a form that `array_of` takes, or raise."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{what} must be a torch.Tensor, not {type(tensor).__name__}. Use torch.tensor(...), "
            "or the _object collectives."
        )
    if tensor.layout is not torch.strided:
        raise TypeError(f"{what} is sparse. Use sparse_allreduce_async, or its to_dense().")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise TypeError(f"{what} is on {tensor.device}. Move it to the CPU or a CUDA GPU.")
    numpy_dtype(tensor.dtype)
    if tensor.is_conj() or tensor.is_neg():
        if in_place:
            raise ValueError(f"{what} is a conjugated or negated view. Pass its clone().")
        return tensor.resolve_conj().resolve_neg()
    return tensor


def array_of(tensor: Tensor) -> Array:
    return on_cuda.array_of(tensor) if is_cuda(tensor) else host_array_of(tensor)


def host_array_of(tensor: Tensor) -> Array:
    # tensor.numpy() is avoided, since the tensor could never be resized afterwards.
    dtype = numpy_dtype(tensor.dtype)
    return _native.array_over(tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor)


def arrays_of(tensors: list[Tensor]) -> list[Array]:
    """Convert tensors that are on one device, with no Python code for each. On a GPU, it is the
    list that keeps their memory alive."""
    addresses, dtypes = map(Tensor.data_ptr, tensors), map(numpy_dtype, map(_DTYPE, tensors))
    shapes, strides = map(_SHAPE, tensors), map(Tensor.stride, tensors)
    if is_cuda(tensors[0]):
        return on_cuda.views_of(tensors, addresses, dtypes, shapes, strides)
    return list(map(_native.array_over, addresses, dtypes, shapes, strides, tensors))


def tensor_of(array: Any) -> Tensor:
    if not isinstance(array, np.ndarray):
        return on_cuda.tensor_of(array)
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def sparse_tensor_of(rows: Rows, like: Tensor, dims: int) -> Tensor:
    """Each index in `rows` is a flat index into the first `dims` dimensions."""
    flat, values = tensor_of(rows.indices), tensor_of(rows.values).to(like.dtype)
    indices = torch.stack(torch.unravel_index(flat, like.shape[:dims]) if dims > 1 else [flat])
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device=like.device, check_invariants=False
    )


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Unlike a comparison of addresses, this works for empty tensors too."""
    is_plain = first.layout is torch.strided and not torch.nn.parameter.is_lazy(first)
    return is_plain and first.device == second.device and first.is_set_to(second)


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        known = dtype_named(str(dtype).removeprefix("torch."))
    except TypeError:
        known = None
    if known is None or not _native.can_send(known):
        raise TypeError(
            f"collectives do not take {dtype}. Convert the tensor, or view it as uint8."
        )
    return known
