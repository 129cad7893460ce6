"""An optimizer's parameters. Sets of them are bit masks, quick to combine and small to send."""

import operator
import zlib
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.torch.bridge import memory_order

_GRAD, _IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")


@dataclass(eq=False, slots=True)
class Slot:
    param: Tensor
    name: str
    bit: int
    order: tuple[int, ...] | None = None  # of its axes in memory, unless that is the usual one
    aside: Tensor | None = None  # what its gradient was before this pass
    hooked: bool = False  # not if a newer optimizer has it too
    bucket: int = 0  # the parameters that it is sent with while backward runs


class Slots(list[Slot]):
    def __init__(self, params: list[Tensor], names: dict[int, str]) -> None:
        """`names` are by id."""
        self.params = list({id(param): param for param in params}.values())
        super().__init__(
            Slot(p, names.get(id(p), f"#{i}"), 1 << i) for i, p in enumerate(self.params)
        )
        self.mask = (1 << len(self)) - 1
        self._summary = ""

    def select(self, mask: int) -> list[Slot]:
        return [slot for slot in self if slot.bit & mask] if mask & self.mask else []

    def summary(self) -> str:
        """Differs between ranks whose parameters do. It is made late, after any model.to(...)."""
        if not self._summary:
            made = [slot for slot in self if not is_lazy(slot.param)]
            for slot in made:
                slot.order = None if slot.param.is_contiguous() else memory_order(slot.param)
            kinds = [(s.name, s.param.shape, s.param.dtype, s.param.is_cuda, s.order) for s in made]
            checksum = zlib.crc32(ascii(kinds).encode())
            self._summary = f"{len(self)} parameters (checksum of their kinds: {checksum:08x})"
        return self._summary


def grads_of(params: list[Tensor]) -> list[Any]:
    return list(map(_GRAD, params))


def values_of(grad: Tensor) -> Tensor:
    return grad._values() if grad.is_sparse else grad


def is_finite(grad: Tensor) -> Tensor:
    return values_of(grad).isfinite().all()


def are_dense(grads: list[Tensor | None]) -> bool:
    try:
        return not any(map(_IS_SPARSE, grads))
    except AttributeError:  # None; looking for it first would take as long again
        return False
