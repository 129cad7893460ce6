"""Has CuPy work on torch's streams and in torch's memory."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import cuda
from ringreduce.torch import internals

device_of = Tensor.get_device


class _Views(list[Array]):
    """The arrays keep no memory alive. This list does, and a collective holds on to it."""

    tensors: list[Tensor]


def on_current_stream(device: int) -> AbstractContextManager[None]:
    """CuPy's own pool could not reclaim what torch has cached, nor torch what CuPy has."""
    cuda.guarding_allocators.add(_allocate)
    return cuda.on_stream(device, internals.current_stream(device), _allocate)


def follow(param: Tensor, before: dict[int, int]) -> None:
    """Make the current stream wait for its device's entry in `before`, and take its place there."""
    device = device_of(param)
    current = internals.current_stream(device)
    if (earlier := before.get(device, current)) != current:
        with on_current_stream(device):
            cuda.wait_for(cuda.external_stream(earlier))
    before[device] = current


def _allocate(size: int) -> Any:
    storage = _new_storage(size, cuda.current_device(), cuda.current_stream().ptr)
    return cuda.lent(storage.data_ptr(), size, storage)


def _new_storage(size: int, device: int, stream: int) -> Any:
    """Once it is freed, torch reuses it only on the stream that was current here."""
    make: Any = torch.UntypedStorage
    if stream == internals.current_stream(device):
        return make(size, device=torch.device("cuda", device))
    with torch.cuda.stream(torch.cuda.get_stream_from_external(stream, device)):
        return make(size, device=torch.device("cuda", device))


def array_of(tensor: Tensor) -> Array:
    view: Array = cuda.from_dlpack(internals.to_dlpack(tensor.detach()), "the tensor")
    return view


def views_of(tensors: list[Tensor], addresses: Iterable[int], *layouts: Iterable[Any]) -> _Views:
    """`layouts` are the dtypes, shapes and strides of the tensors, which are on one device."""
    views = _Views(map(cuda.view_at, addresses, repeat(device_of(tensors[0])), *layouts))
    views.tensors = tensors
    return views


def tensor_of(array: Any) -> Tensor:
    """Return an ordinary tensor, which owns its memory and on which `record_stream` works."""
    if not isinstance(cuda.owner_of(array), torch.UntypedStorage):
        with on_current_stream(array.data.device_id):
            array = array.copy()
    storage: Any = cuda.owner_of(array)
    start = (array.data.ptr - storage.data_ptr()) // array.itemsize if array.size else 0
    steps = [stride // array.itemsize for stride in array.strides]
    empty = torch.empty(0, dtype=getattr(torch, array.dtype.name), device=storage.device)
    return empty.set_(storage, start, array.shape, steps)
