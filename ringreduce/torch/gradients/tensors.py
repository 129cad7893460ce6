"""The `.grad` of an optimizer's parameters, as the training layer's `Gradients`."""

import math
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.tensors.arrays import Array
from ringreduce.torch import bridge
from ringreduce.torch.gradients.passes import forget_last_pass
from ringreduce.torch.gradients.slots import GRAD, IS_SPARSE, Slots
from ringreduce.torch.gradients.watch import Author, GradientWatch
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.passes.book import Seen
from ringreduce.training.passes.gradients import Parameter


class TorchGradients:
    # Our own writes are counted across optimizers, since views of one buffer share a version.
    _writes = _writes_seen = 0

    def __init__(self, all_parameters: Callable[[], Iterable[Tensor]]) -> None:
        """`all_parameters` gives those of every optimizer."""
        self._watch = GradientWatch(all_parameters)
        self._kept: dict[int, Tensor] = {}
        self._parked: dict[int, Tensor] = {}
        self.set_parameters([], [], 0)

    def set_parameters(self, params: list[Tensor], names: list[str], owned: int) -> None:
        self.params = {1 << place: param for place, param in enumerate(params)}
        self._slots, self._names = Slots(self.params), dict(zip(self.params, names, strict=True))
        self.owned, self._summary = owned, ""
        self._orders: dict[int, tuple[int, ...]] = {}  # memory order, if not contiguous
        self._watch.follow(self._slots, owned)

    def summary(self) -> str:
        """The summary is made on first use, so that it comes after any model.to(...)."""
        if self._summary:
            return self._summary
        made = {bit: param for bit, param in self.params.items() if not is_lazy(param)}
        self._orders = {b: bridge.memory_order(p) for b, p in made.items() if not p.is_contiguous()}
        kinds = [(self._names[bit], p.shape, p.dtype, p.is_cuda) for bit, p in made.items()]
        checksum = zlib.crc32(ascii([kinds, self._orders]).encode())
        summary = f"{len(self.params)} parameters (checksum of their kinds: {checksum:08x})"
        self._summary = summary if len(made) == len(self.params) else ""
        return summary

    def describe(self, mask: int) -> dict[int, Parameter]:
        pairs = self._slots.items(mask)
        return {bit: Parameter(self._names[bit], p.nbytes, bridge.is_cuda(p)) for bit, p in pairs}

    def parameters(self) -> dict[str, Array]:
        made = ((bit, param) for bit, param in self.params.items() if not is_lazy(param))
        return {self._names[bit]: bridge.array_of(param) for bit, param in made}

    def stream(self, mask: int = -1) -> AbstractContextManager[object]:
        return bridge.stream_of(self._slots.params(mask))

    def look(self, after_pass: bool = False, for_zeros: bool = False) -> Seen:
        self._writes_seen = TorchGradients._writes
        return self._watch.look(Author.AUTOGRAD if after_pass else Author.PROGRAM, for_zeros)

    def remember(self) -> None:
        if self._writes_seen != TorchGradients._writes:
            self._writes_seen = TorchGradients._writes
            self._watch.look(Author.RINGREDUCE)

    def end_meeting(self) -> None:
        self.remember()
        self._watch.share_again()

    def take_early(self, mask: int) -> bool:
        return self._watch.take_early(mask)

    def scale(self, mask: int, factor: float) -> None:
        with torch.no_grad():
            for grad in self._slots.existing(mask).values():
                TorchGradients._writes += 1
                grad.mul_(factor) if factor else grad.zero_()

    def drop(self, mask: int) -> None:
        TorchGradients._writes += 1
        for param in self._slots.params(mask):
            param.grad = None

    def start_afresh(self) -> None:
        forget_last_pass()
        self.drop(-1)
        self._kept, self._parked = {}, {}
        self.look()

    def keep(self, mask: int) -> None:
        self._kept |= {
            bit: grad.detach().clone() for bit, grad in self._slots.existing(mask).items()
        }

    def add_kept(self, mask: int, factor: float) -> None:
        with torch.no_grad():
            for bit, grad in self._slots.existing(mask).items():
                grad.add_(self._kept[bit], alpha=factor)

    def free_kept(self, still_kept: int) -> None:
        self._kept = {bit: grad for bit, grad in self._kept.items() if bit & still_kept}

    def park(self, mask: int) -> None:
        self._watch.taken &= ~mask
        for bit, grad in self._slots.existing(mask & ~sum(self._parked)).items():
            self._parked[bit], self.params[bit].grad = grad, None

    def unpark(self) -> None:
        for bit, grad in self._parked.items():
            grad.detach().add_(GRAD(self.params[bit]).detach())
            self.params[bit].grad = grad
        self._parked = {}
        TorchGradients._writes += 1

    def read(self, mask: int, kept: int = 0) -> list[Gradient]:
        grads = self._slots.grads(mask)
        if mask & kept:
            grads = list(map(self._kept.get, self._slots.bits(mask), grads))
        if any(map(IS_SPARSE, grads)) or any(map(bridge.is_cuda, grads)):
            return [_rows_of(grad) if grad.is_sparse else bridge.array_of(grad) for grad in grads]
        return [*bridge.arrays_of(grads)] if grads else []

    def dense(self, mask: int) -> list[Array]:
        for param in self._slots.params(mask & ~self._watch.dense | mask & sum(self._parked)):
            if param.grad is None or param.grad.is_sparse:
                param.grad = _densified(param)
                TorchGradients._writes += 1
        grads = self._slots.grads(mask)
        if mask & sum(self._orders):  # Permuted like this, channels-last tensors need no copy.
            orders = map(self._orders.get, self._slots.bits(mask))
            grads = [
                g.permute(order) if order else g for g, order in zip(grads, orders, strict=True)
            ]
        return bridge.arrays_of(grads)

    def dense_copy(self, bit: int) -> Array:
        return bridge.array_of(_densified(self.params[bit]))

    def rows(self, bit: int, dims: int) -> Rows:
        param = self.params[bit]
        if _has_sparse(param):
            return _rows_of(GRAD(param))
        indices = bridge.array_of(param.new_empty(0, dtype=torch.int64))
        values = bridge.array_of(param.new_empty(0, *param.shape[dims:]))
        return Rows(indices, values, (math.prod(param.shape[:dims]), *param.shape[dims:]))

    def set_sparse(self, bit: int, dims: int, value: Gradient) -> None:
        param = self.params[bit]
        TorchGradients._writes += 1
        if isinstance(value, Rows):
            grad = bridge.sparse_tensor_of(value, param, dims)
        else:
            grad = bridge.tensor_of(value).to(param.dtype).to_sparse(dims)
        with torch.no_grad():  # It is copied, since autograd cannot grow an array's memory.
            param.grad = GRAD(param).zero_().copy_(grad) if _has_sparse(param) else grad.clone()


def _has_sparse(param: Tensor) -> bool:
    """In a sparse reduction, a dense gradient is only the zeros of a rank that gave it up."""
    return param.grad is not None and param.grad.is_sparse


def _densified(param: Tensor) -> Tensor:
    zeros = torch.zeros_like(param)
    return zeros if param.grad is None else zeros.add_(param.grad.detach())


def _rows_of(grad: Tensor) -> Rows:
    grad, dims = grad.detach().coalesce(), grad.sparse_dim()
    indices = grad.indices()[0]
    for axis in range(1, dims):
        indices = indices * grad.shape[axis] + grad.indices()[axis]
    shape = math.prod(grad.shape[:dims]), *grad.shape[dims:]
    return Rows(bridge.array_of(indices), bridge.array_of(grad.values()), shape)
