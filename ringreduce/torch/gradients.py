"""The `.grad` of an optimizer's parameters, as the training layer's `Gradients`."""

import math
import operator
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.arrays import Array, overlapping
from ringreduce.torch import bridge, internals
from ringreduce.training.passes.book import Seen
from ringreduce.training.passes.gradients import Parameter
from ringreduce.training.rows import Gradient, Rows

# A reference to a gradient would keep its memory, and a weak one would make `swap_tensors` raise.
# So it is known by its id, and this attribute tells it from a later tensor with the same id.
_MARK = "_ringreduce_seen"
_GRAD, _IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")


class TorchGradients:
    """A model may have hundreds of small parameters, so the usual paths use no Python loop."""

    # They are counted for all optimizers together, since views of one buffer share a version.
    _writes = _writes_seen = 0

    def __init__(self, all_parameters: Callable[[], Iterable[Tensor]]) -> None:
        """`all_parameters` gives those of every optimizer."""
        self._all_parameters = all_parameters
        self.params: dict[int, Tensor] = {}  # by bit
        self._kept: dict[int, Tensor] = {}
        self._parked: dict[int, Tensor] = {}
        self._stamps: dict[int, Any] = {}  # by bit, each gradient's id and version at the last look
        # By address, a gradient that autograd made of shared memory, and the parameters it gave it.
        self._twins: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self.set_parameters([], [], 0)

    def set_parameters(self, params: list[Tensor], names: list[str], owned: int) -> None:
        bits = [1 << place for place in range(len(params))]
        self.params = dict(zip(bits, params, strict=True))
        self._names = dict(zip(bits, names, strict=True))
        self.owned, self._summary = owned, ""
        self._orders: dict[
            int, tuple[int, ...]
        ] = {}  # of the axes in memory, where that is unusual
        self._selections: dict[int, tuple[list[int], list[Tensor]]] = {}

    def _select(self, mask: int) -> tuple[list[int], list[Tensor]]:
        if mask not in self._selections:
            if len(self._selections) > len(self.params):  # Branches can give a new one each time.
                self._selections.clear()
            bits = list(filter(mask.__and__, self.params))
            self._selections[mask] = bits, list(map(self.params.__getitem__, bits))
        return self._selections[mask]

    def _grads(self, mask: int) -> list[Any]:
        return list(map(_GRAD, self._select(mask)[1]))

    def _existing(self, mask: int) -> dict[int, Tensor]:
        pairs = zip(self._select(mask)[0], self._grads(mask), strict=True)
        return {bit: grad for bit, grad in pairs if grad is not None}

    def summary(self) -> str:
        """It is made late, after any model.to(...)."""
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
        pairs = zip(*self._select(mask), strict=True)
        return {bit: Parameter(self._names[bit], p.nbytes, bridge.is_cuda(p)) for bit, p in pairs}

    def parameters(self) -> dict[str, Array]:
        made = ((bit, param) for bit, param in self.params.items() if not is_lazy(param))
        return {self._names[bit]: bridge.array_of(param) for bit, param in made}

    def stream(self) -> AbstractContextManager[object]:
        return bridge.stream_of(self._select(-1)[1][-1:])

    def look(self, after_pass: bool = False, for_zeros: bool = False) -> Seen:
        bits, grads = self._select(self.owned)[0], self._grads(self.owned)
        exist = list(map(operator.is_not, grads, repeat(None)))
        if not all(exist):
            bits, grads = list(compress(bits, exist)), list(compress(grads, exist))
        is_sparse = list(map(_IS_SPARSE, grads))
        sparse = {b: g.sparse_dim() for b, g in compress(zip(bits, grads, strict=True), is_sparse)}
        self._twins = self._twins if after_pass else {}
        before, is_known = self._stamps, list(map(hasattr, grads, repeat(_MARK)))
        if new := 0 if all(is_known) else sum(compress(bits, map(operator.not_, is_known))):
            self._adopt(new & ~sum(sparse), after_pass)
            grads = self._grads(sum(bits))
            deque(map(setattr, grads, repeat(_MARK), repeat(True)), 0)
        stamps = zip(map(id, grads), internals.versions_of(grads), strict=True)
        self._stamps = now = dict(zip(bits, stamps, strict=True))
        changed = sum(before) & new
        if now != before:
            changed |= sum(
                compress(before, map(operator.ne, map(now.get, before), before.values()))
            )
        self._writes_seen = TorchGradients._writes
        is_cleared = for_zeros and changed and not any(_values_of(grad).any() for grad in grads)
        return Seen(sum(bits), sparse, changed, new, bool(is_cleared))

    def end_round(self) -> None:
        """Gradients that shared memory do so again if they can, since clipping shows that."""
        self.remember()
        twins, self._twins = self._twins, {}
        for first, other in (
            (_GRAD(each[0]), param) for _, each in twins.values() for param in each[1:]
        ):
            if first is not None and other.grad is not None and torch.equal(first, other.grad):
                other.grad = first.detach()

    def remember(self) -> None:
        if self._writes_seen != TorchGradients._writes:
            self.look(after_pass=True)

    def take_early(self, mask: int) -> bool:
        grads = self._existing(mask)
        if sum(grads) != mask or any(map(_IS_SPARSE, grads.values())):
            return False
        self._adopt(sum(bit for bit, grad in grads.items() if not hasattr(grad, _MARK)), True)
        for grad in self._grads(mask):
            setattr(grad, _MARK, True)
        return True

    def _adopt(self, mask: int, are_autograds: bool) -> None:
        """New dense gradients are reduced where they lie, so each must have memory of its own."""
        params, grads = self._select(mask)[1], self._grads(mask)
        if are_autograds:  # It may have made one a view of any gradient that passed through it.
            unfit = list(compress(params, map((1).__lt__, internals.users_of(grads))))
            for param, grad in zip(unfit, map(_GRAD, unfit), strict=True):
                self._twins.setdefault(grad.data_ptr(), (grad, []))[1].append(param)
        else:  # Views of one flat buffer are fine, and must stay.
            unfit = [param for param in params if _repeats_itself(param.grad)]
            unfit += _overlapping(self._all_parameters())
        unfit += compress(params, map(Tensor.is_neg, grads))
        unfit += compress(params, map(Tensor.is_conj, grads))
        for param in unfit:
            param.grad = torch.empty_like(param).copy_(_GRAD(param))

    def scale(self, mask: int, factor: float) -> None:
        with torch.no_grad():
            for grad in self._existing(mask).values():
                TorchGradients._writes += 1
                grad.mul_(factor) if factor else grad.zero_()

    def drop(self, mask: int) -> None:
        TorchGradients._writes += 1
        for param in self._select(mask)[1]:
            param.grad = None

    def keep(self, mask: int) -> None:
        self._kept |= {bit: grad.detach().clone() for bit, grad in self._existing(mask).items()}

    def add_kept(self, mask: int, factor: float) -> None:
        with torch.no_grad():
            for bit, grad in self._existing(mask).items():
                grad.add_(self._kept[bit], alpha=factor)

    def free_kept(self, still_kept: int) -> None:
        self._kept = {bit: grad for bit, grad in self._kept.items() if bit & still_kept}

    def park(self, mask: int) -> None:
        for bit, grad in self._existing(mask & ~sum(self._parked)).items():
            self._parked[bit], self.params[bit].grad = grad, None

    def unpark(self) -> None:
        for bit, grad in self._parked.items():
            grad.detach().add_(_GRAD(self.params[bit]).detach())
            self.params[bit].grad = grad
        self._parked = {}
        TorchGradients._writes += 1

    def read(self, mask: int, kept: int = 0) -> list[Gradient]:
        grads = self._grads(mask)
        if mask & kept:
            grads = list(map(self._kept.get, self._select(mask)[0], grads))
        if any(map(_IS_SPARSE, grads)):
            return [_rows_of(grad) if grad.is_sparse else bridge.array_of(grad) for grad in grads]
        return [*bridge.arrays_of(grads)]

    def dense(self, mask: int) -> list[Array]:
        (bits, params), grads = self._select(mask), self._grads(mask)
        if any(map(getattr, grads, repeat("is_sparse"), repeat(True))):
            for param, grad in zip(params, grads, strict=True):
                if grad is None or grad.is_sparse:
                    param.grad = _densified(param)
            grads = self._grads(mask)
            TorchGradients._writes += 1
        if mask & sum(self._orders):  # In their own order, channels-last tensors need no copy.
            orders = map(self._orders.get, bits)
            grads = [
                g.permute(order) if order else g for g, order in zip(grads, orders, strict=True)
            ]
        return bridge.arrays_of(grads)

    def dense_copy(self, bit: int) -> Array:
        return bridge.array_of(_densified(self.params[bit]))

    def rows(self, bit: int, dims: int) -> Rows:
        param = self.params[bit]
        if param.grad is not None:
            return _rows_of(param.grad)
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
            param.grad = grad.clone() if param.grad is None else param.grad.zero_().copy_(grad)


def _values_of(grad: Tensor) -> Tensor:
    values: Tensor = internals.sparse_values(grad) if grad.is_sparse else grad
    return values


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


def _repeats_itself(grad: Any) -> bool:
    """The gradient of a sum is one number, expanded."""
    return any(size > 1 and not step for size, step in zip(grad.shape, grad.stride(), strict=True))


def _overlapping(params: Iterable[Tensor]) -> list[Tensor]:
    """Without these, no two contiguous gradients share memory."""
    plain = [
        p for p in params if (g := p.grad) is not None and not g.is_sparse and g.is_contiguous()
    ]
    addresses, sizes = [_GRAD(p).data_ptr() for p in plain], [_GRAD(p).nbytes for p in plain]
    return [plain[index] for index in overlapping(addresses, sizes)]
