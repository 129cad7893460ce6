"""Reduces some gradients in one call, where they lie if that is safe."""

from typing import Any

import torch
from torch import Tensor

import ringreduce as rr
from ringreduce.core.calls import Kind
from ringreduce.core.group import Group
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import ASYNC, GROUPED, IN_PLACE, submit
from ringreduce.torch import bridge
from ringreduce.torch.compression import Compression, Compressor
from ringreduce.torch.ledger import Slot

_storage_users = getattr(torch._C, "_storage_Use_Count", lambda _: 3)
_TENSOR_AND_STORAGE_OBJECT = 2


class Transfer:
    """The gradients must be dense, and all on the CPU or all on the GPU."""

    def __init__(
        self,
        group: Group,
        name: str,
        slots: list[Slot],
        grads: list[Tensor],
        how: Arithmetic,
        compression: Compressor,
    ) -> None:
        self.slots, self.grads = slots, grads
        self._compression = compression
        self._copies: list[tuple[Tensor, Tensor, Any]] = []
        with group.refusing(Kind.ALLREDUCE, name):
            arrays = list(map(bridge.array_of, map(self._buffer, slots, grads)))
        with bridge.stream_of(grads[:1]):
            mode, argument = GROUPED | IN_PLACE | ASYNC, how if how.scales else how.op
            self._ticket = submit(group, Kind.ALLREDUCE, arrays, mode, name, argument)

    def _buffer(self, slot: Slot, grad: Tensor) -> Tensor:
        # Autograd may have made the gradient a view of one that it still needs, or of another
        # parameter's.
        alone = _storage_users(grad.untyped_storage()._cdata) <= _TENSOR_AND_STORAGE_OBJECT
        view = grad if slot.order is None else grad.permute(slot.order)
        if alone and self._compression is Compression.none and view.is_contiguous():
            return view
        view = view.detach()
        buffer, context = self._compression.compress(view)
        if not alone or not buffer.is_contiguous():
            buffer = buffer.clone(memory_format=torch.contiguous_format)
        self._copies.append((view, buffer, context))
        return buffer

    def finish(self) -> None:
        with bridge.stream_of(self.grads[:1]):
            rr.synchronize(self._ticket)
        for view, buffer, context in self._copies:
            view.copy_(self._compression.decompress(buffer, context))
