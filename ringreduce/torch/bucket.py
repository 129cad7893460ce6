"""Reduces some gradients in one call: where they lie if that is safe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ringreduce as rr
from ringreduce.core.calls import Kind
from ringreduce.core.group import Group
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import ASYNC, GROUPED, IN_PLACE, submit
from ringreduce.torch import bridge
from ringreduce.torch.compression import Compression
from ringreduce.torch.slots import Slot

# Larger buckets save calls, and smaller ones start earlier.
_BUCKET_BYTES = 8 << 20
# Smaller gradients wait for the end of the pass, when they need no look at each one's storage.
_SMALL_BYTES = 32 << 10
_ALONE = 2  # users of a storage: one tensor, and the object that is asked
_storage_users = getattr(torch._C, "_storage_Use_Count", lambda _: _ALONE + 1)


class Bucket:
    """The parameters must be all on the CPU or all on the GPU."""

    def __init__(self, slots: list[Slot], name: str, compression: Any, small: bool) -> None:
        self.slots, self.params = slots, [slot.param for slot in slots]
        self.mask = sum(slot.bit for slot in slots)
        self.small = small
        self._name, self._compression = f"{name}, from {slots[0].name[:200]}", compression
        self._as_they_are = small and compression is Compression.none

    def send(
        self, group: Group, grads: list[Tensor], how: Arithmetic, wait: bool, is_only: bool
    ) -> Callable[[], None]:
        """Once what this returns has been called, `grads` hold the result.

        Unless it `is_only` optimizer in its round, small gradients may share memory with another's.
        """
        copies = _Copies(self._compression)
        with group.refusing(Kind.ALLREDUCE, self._name), torch.no_grad():
            buffers = (
                grads
                if self._as_they_are and is_only
                else list(map(copies.buffer, self.slots, grads))
            )
            arrays = bridge.arrays_of(buffers)
        with bridge.stream_of(grads[:1]):
            mode = GROUPED | IN_PLACE | ASYNC * (not wait)
            ticket = submit(group, Kind.ALLREDUCE, arrays, mode, self._name, how.simplest)

        def finish() -> None:
            if not wait:
                with bridge.stream_of(grads[:1]):
                    rr.synchronize(ticket)
            copies.write_back()

        return finish


class _Copies:
    """Stand-ins for the tensors that cannot be reduced as they are."""

    def __init__(self, compression: Any) -> None:
        self._compression = compression
        self._copies: list[tuple[Tensor, Tensor, Any]] = []

    def buffer(self, slot: Slot, grad: Tensor) -> Tensor:
        # Autograd may have made it a view of a gradient that it still needs, or of another
        # parameter's.
        alone = _storage_users(grad.untyped_storage()._cdata) <= _ALONE
        view = grad if slot.order is None else grad.permute(slot.order)
        if alone and self._compression is Compression.none and view.is_contiguous():
            return view
        buffer, context = self._compression.compress(view)
        if not alone or not buffer.is_contiguous():
            buffer = buffer.clone(memory_format=torch.contiguous_format)
        self._copies.append((view.detach(), buffer, context))
        return buffer

    def write_back(self) -> None:
        for view, buffer, context in self._copies:
            view.copy_(self._compression.decompress(buffer.detach(), context))


def make_buckets(slots: list[Slot], name: str, compression: Any) -> list[Bucket]:
    """In the order to send them: the last parameters first, as a backward pass goes, and the small
    ones after all others have been copied where they need to be."""
    large: list[list[Slot]] = []
    small: list[list[Slot]] = []
    for on_gpu in (False, True):
        size = _BUCKET_BYTES
        small.append([])
        for slot in (slot for slot in reversed(slots) if bridge.is_cuda(slot.param) == on_gpu):
            if slot.param.nbytes < _SMALL_BYTES and slot.order is None:
                small[-1].append(slot)
                continue
            if size >= _BUCKET_BYTES:
                large.append([])
                size = 0
            large[-1].append(slot)
            size += slot.param.nbytes
    buckets = [Bucket(part, name, compression, False) for part in large]
    return buckets + [Bucket(part, name, compression, True) for part in small if part]
