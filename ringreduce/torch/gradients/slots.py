"""An optimizer's parameters, each under the bit by which the training layer knows it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

GRAD, IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")


class Slots:
    """A loop asks for the same few masks at every step, so the lists for each are cached."""

    def __init__(self, by_bit: dict[int, Tensor]) -> None:
        self.by_bit = by_bit
        keep = functools.lru_cache(maxsize=16 + 2 * len(by_bit))
        self.bits = bits = keep(lambda mask: list(filter(mask.__and__, by_bit)))
        self.params = keep(lambda mask: list(map(by_bit.__getitem__, bits(mask))))

    def items(self, mask: int) -> list[tuple[int, Tensor]]:
        return list(zip(self.bits(mask), self.params(mask), strict=True))

    def grads(self, mask: int) -> list[Any]:
        return list(map(GRAD, self.params(mask)))

    def existing(self, mask: int) -> dict[int, Tensor]:
        return {bit: param.grad for bit, param in self.items(mask) if param.grad is not None}

    def mask_where(self, condition: Callable[[Tensor], object]) -> int:
        return sum(bit for bit, param in self.by_bit.items() if condition(param))
