"""Finds out what has happened to some parameters' gradients since the last call of `look`."""

import enum
from collections.abc import Callable, Iterable
from itertools import compress, count, repeat
from operator import is_, is_not, ne
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.tensors.arrays import overlapping
from ringreduce.torch import internals
from ringreduce.torch.gradients.slots import GRAD, IS_SPARSE, Slots
from ringreduce.training.passes.book import Seen

# A small gradient is recognised by a reference to it. That would hold a large one's memory, and
# a weak one would make `swap_tensors` raise, so a large one carries a token in this attribute.
_TOKEN, _LARGE_BYTES = "_ringreduce_token", 32 << 10


class Author(enum.Enum):
    """Who has had the gradients since the last look."""

    PROGRAM = enum.auto()
    AUTOGRAD = enum.auto()
    RINGREDUCE = enum.auto()


class GradientWatch:
    """A model may have hundreds of small parameters, so the usual paths use no Python loop."""

    def __init__(self, everyone: Callable[[], Iterable[Tensor]]) -> None:
        """`everyone` gives the parameters of all optimizers."""
        self._everyone = everyone
        self._last = Seen(0, {}, 0)
        # These describe the gradients that existed at the last look.
        self._bits, self._tokens, self._versions = list[int](), list[Any](), list[int]()
        self.taken = 0  # These gradients have been taken for sending since then.
        # By address, this has gradients that autograd made share memory, with their parameters.
        self._twins: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self.follow(Slots({}), 0)

    def follow(self, slots: Slots, mask: int) -> None:
        self._slots, self._mask = slots, mask
        self._large = slots.mask_where(lambda p: is_lazy(p) or p.nbytes >= _LARGE_BYTES)
        # Only these parameters can get conjugated or negated views as gradients from autograd.
        self._odd = slots.mask_where(lambda p: is_lazy(p) or p.is_complex() or p.numel() == 1)

    def look(self, author: Author, for_zeros: bool = False) -> Seen:
        if author is Author.PROGRAM:
            self._twins = {}
        before, (present, grads) = self._last, self._existing()
        bits, tokens = self._slots.bits(present), self._tokens_of(present, grads)
        sparse, new = before.sparse, self._new(present, bits, tokens)
        if new or present != before.present:
            places = compress(count(), map(IS_SPARSE, grads))
            sparse = {bits[place]: grads[place].sparse_dim() for place in places}
            fresh = 0 if author is Author.RINGREDUCE else new & ~sum(sparse) & ~self.taken
            if fresh and self._adopt(fresh, grads if fresh == present else None, author):
                grads = self._slots.grads(present)
                tokens = self._tokens_of(present, grads)

        versions = list(map(internals.version_of, grads))
        changed = before.present & (new | ~present)
        if before.present & ~changed and (bits, versions) != (self._bits, self._versions):
            earlier = dict(zip(self._bits, self._versions, strict=True))
            written = compress(bits, map(ne, map(earlier.get, bits), versions))
            changed |= before.present & sum(written)
        may_be_cleared = for_zeros and (changed or author is Author.AUTOGRAD)
        is_cleared = may_be_cleared and not any(map(_has_values, grads))
        self._bits, self._tokens, self._versions, self.taken = bits, tokens, versions, 0
        is_edited = author is Author.PROGRAM and new == present and all(versions)
        is_edited = is_edited and any(map(_has_values, grads))
        self._last = Seen(present, sparse, changed, new, bool(is_cleared), is_edited)
        return self._last

    @property
    def dense(self) -> int:
        """A mask of the dense gradients that existed at the last look."""
        return self._last.present & ~sum(self._last.sparse)

    def _existing(self) -> tuple[int, list[Tensor]]:
        grads = self._slots.grads(self._mask)
        kinds = set(map(type, grads))
        if NoneType not in kinds or len(kinds) == 1:
            return (0, []) if NoneType in kinds else (self._mask, grads)
        exist = list(map(is_not, grads, repeat(None)))
        return sum(compress(self._slots.bits(self._mask), exist)), list(compress(grads, exist))

    def _tokens_of(self, mask: int, grads: list[Tensor]) -> list[Any]:
        if not mask & self._large:
            return grads
        pairs = zip(self._slots.bits(mask), grads, strict=True)
        return [vars(g).setdefault(_TOKEN, []) if bit & self._large else g for bit, g in pairs]

    def _new(self, mask: int, bits: list[int], tokens: list[Any]) -> int:
        if not mask & self._last.present:
            return mask
        if mask == self._last.present and all(map(is_, tokens, self._tokens)):
            return 0
        earlier = dict(zip(self._bits, self._tokens, strict=True))
        return sum(compress(bits, map(is_not, map(earlier.get, bits), tokens)))

    def take_early(self, mask: int) -> bool:
        """Mark these as being sent during a pass, so that the next look does not replace them."""
        grads = self._slots.grads(mask)
        if any(grad is None or grad.is_sparse for grad in grads):
            return False
        new = self._new(mask, self._slots.bits(mask), self._tokens_of(mask, grads))
        self._adopt(new, None, Author.AUTOGRAD)
        self.taken |= mask
        return True

    def _adopt(self, mask: int, grads: list[Tensor] | None, author: Author) -> bool:
        """Copy new gradients that cannot be reduced in place, and say whether there were any."""
        slots, unfit = self._slots, []
        if author is Author.PROGRAM:  # Views of one flat buffer are fine, and must stay.
            unfit = _overlapping(self._everyone())
        elif max(users := list(internals.users_of(grads or slots.grads(mask))), default=1) > 1:
            # Autograd may have made one a view of any other gradient that it has computed.
            unfit = [
                param for param, each in zip(slots.params(mask), users, strict=True) if each > 1
            ]
            for param, grad in zip(unfit, map(GRAD, unfit), strict=True):
                self._twins.setdefault(grad.data_ptr(), (grad, []))[1].append(param)
        suspects = slots.params(mask if author is Author.PROGRAM else mask & self._odd)
        unfit += (param for param in suspects if _is_unwritable(param.grad))
        for param in unfit:
            # Through `.data` its version starts at 0, so the copy does not look like an edit.
            param.grad = torch.empty_like(param).copy_(GRAD(param)).data
        return bool(unfit)

    def share_again(self) -> None:
        """Restore sharing between equal gradients, since it affects the result of clipping."""
        twins, self._twins = self._twins, {}
        for _, (first, *others) in twins.values():
            for other in others:
                pair = GRAD(first), GRAD(other)
                if all(each is not None for each in pair) and torch.equal(*pair):
                    other.grad = pair[0].detach()


def _has_values(grad: Tensor) -> bool:
    return bool((internals.sparse_values(grad) if grad.is_sparse else grad).any())


def _is_unwritable(grad: Any) -> bool:
    """The gradient of a sum, for example, is one number that has been expanded."""
    steps = zip(grad.shape, grad.stride(), strict=True)
    return grad.is_conj() or grad.is_neg() or any(size > 1 and not step for size, step in steps)


def _overlapping(params: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters whose gradients must be copied so that no contiguous ones overlap."""
    plain = [
        p for p in params if (g := p.grad) is not None and not g.is_sparse and g.is_contiguous()
    ]
    addresses, sizes = [GRAD(p).data_ptr() for p in plain], [GRAD(p).nbytes for p in plain]
    return [plain[index] for index in overlapping(addresses, sizes)]
