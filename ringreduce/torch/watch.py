"""Finds out what has happened to some parameters' gradients since it last looked."""

import enum
import operator
from collections.abc import Callable, Iterable
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.arrays import overlapping
from ringreduce.torch import internals
from ringreduce.training.passes.book import Seen

GRAD, IS_SPARSE = operator.attrgetter("grad"), operator.attrgetter("is_sparse")
# A small gradient is known again by a reference to it. That would keep a large one's memory, and
# a weak one would make `swap_tensors` raise, so a large one carries a token in this attribute.
_TOKEN, _LARGE_BYTES = "_ringreduce_token", 32 << 10


class Author(enum.Enum):
    """Who has had the gradients since the last look."""

    PROGRAM = enum.auto()
    AUTOGRAD = enum.auto()
    RINGREDUCE = enum.auto()


class Watch:
    """A model may have hundreds of small parameters, so the usual paths use no Python loop."""

    def __init__(self, params: dict[int, Tensor], everyone: Callable[[], Iterable[Tensor]]) -> None:
        """`params` are by bit, and `everyone` gives those of all optimizers."""
        self._bits, self._params, self._everyone = list(params), list(params.values()), everyone
        self._large = [
            i for i, p in enumerate(self._params) if is_lazy(p) or p.nbytes >= _LARGE_BYTES
        ]
        # Only their gradients can be conjugated or negated views when autograd stores them.
        self._odd = [
            i for i, p in enumerate(self._params) if is_lazy(p) or p.is_complex() or p.numel() == 1
        ]
        self._tokens: list[Any] = [None] * len(params)
        self._versions: list[int | None] = [None] * len(params)
        self._last, self._is_current = Seen(0, {}, 0), False  # Does it go with the tokens?
        # By address, a gradient that autograd made of shared memory, and the parameters it gave it.
        self._twins: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def carry_on_from(self, earlier: "Watch") -> None:
        """For the parameters that both have in the same place."""
        for place, (old, new) in enumerate(zip(earlier._params, self._params, strict=False)):
            if old is new and earlier._bits[place] == self._bits[place]:
                self._tokens[place] = earlier._tokens[place]
                self._versions[place] = earlier._versions[place]
        self._last = earlier._last

    def look(self, author: Author, for_zeros: bool = False) -> Seen:
        if author is Author.PROGRAM:
            self._twins = {}
        grads, before = list(map(GRAD, self._params)), self._last
        tokens = self._tokens_of(grads)
        if self._is_current and all(map(operator.is_, tokens, self._tokens)):
            present, sparse, new = before.present, before.sparse, 0
        else:
            present, sparse, new = self._survey(grads, tokens, author)
        versions = list(internals.versions_of(grads) if present else repeat(None, len(grads)))
        changed = before.present & (new | ~present)
        if before.present & ~changed and versions != self._versions:
            changed |= before.present & self._mask(map(operator.ne, versions, self._versions))
        self._versions = versions
        existing = (grad for grad in grads if grad is not None)
        is_cleared = for_zeros and changed and not (present and any(map(_has_values, existing)))
        self._last = Seen(present, sparse, changed, new, bool(is_cleared))
        return self._last

    def _mask(self, flags: Iterable[object]) -> int:
        return sum(compress(self._bits, flags))

    def _tokens_of(self, grads: list[Any]) -> list[Any]:
        tokens = grads.copy()
        for place in self._large:
            if grads[place] is not None:
                tokens[place] = vars(grads[place]).setdefault(_TOKEN, [])
        return tokens

    def _survey(
        self, grads: list[Any], tokens: list[Any], author: Author
    ) -> tuple[int, dict[int, int], int]:
        """Returns the gradients that are present, sparse and new. It may replace new ones."""
        exist = list(map(operator.is_not, grads, repeat(None)))
        is_new = exist
        if self._last.present:
            is_new = list(map(operator.and_, exist, map(operator.is_not, tokens, self._tokens)))
        present, new, sparse = self._mask(exist), self._mask(is_new), {}
        if any(map(IS_SPARSE, compress(grads, exist))):
            found = compress(zip(self._bits, grads, strict=True), exist)
            sparse = {bit: grad.sparse_dim() for bit, grad in found if grad.is_sparse}
            is_new = [bool(bit & new) and bit not in sparse for bit in self._bits]
        if new and author is not Author.RINGREDUCE and self._adopt(grads, is_new, author):
            grads[:] = map(GRAD, self._params)
            tokens = self._tokens_of(grads)
        self._tokens, self._is_current = tokens, True
        return present, sparse, new

    def take_early(self, mask: int) -> bool:
        """Amid a pass. The look at its end must not replace what is being sent."""
        places = [place for place, bit in enumerate(self._bits) if bit & mask]
        grads: list[Any] = [None] * len(self._bits)
        for place in places:
            grads[place] = self._params[place].grad
            if grads[place] is None or grads[place].is_sparse:
                return False
        tokens, is_new = self._tokens_of(grads), [False] * len(grads)
        for place in places:
            is_new[place] = tokens[place] is not self._tokens[place]
        if self._adopt(grads, is_new, Author.AUTOGRAD):
            tokens = self._tokens_of(list(map(GRAD, self._params)))
        for place in places:
            self._tokens[place] = tokens[place]
        self._last, self._is_current = self._last._replace(present=self._last.present | mask), False
        return True

    def _adopt(self, grads: list[Any], is_new: list[bool], author: Author) -> bool:
        """New dense gradients are reduced where they lie, so each must have memory of its own."""
        params = list(compress(self._params, is_new))
        if author is Author.AUTOGRAD:  # It may have made one a view of any other gradient.
            users = internals.users_of(compress(grads, is_new))
            unfit = list(compress(params, map((1).__lt__, users)))
            for param, grad in zip(unfit, map(GRAD, unfit), strict=True):
                self._twins.setdefault(grad.data_ptr(), (grad, []))[1].append(param)
            params = [self._params[place] for place in self._odd if is_new[place]]
        else:  # Views of one flat buffer are fine, and must stay.
            unfit = _overlapping(self._everyone())
        unfit += (param for param in params if _is_unwritable(param.grad))
        for param in unfit:
            param.grad = torch.empty_like(param).copy_(GRAD(param))
        return bool(unfit)

    def share_again(self) -> None:
        """Gradients that shared memory do so again if they are equal, since clipping shows that."""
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
    """Without these, no two contiguous gradients share memory."""
    plain = [
        p for p in params if (g := p.grad) is not None and not g.is_sparse and g.is_contiguous()
    ]
    addresses, sizes = [GRAD(p).data_ptr() for p in plain], [GRAD(p).nbytes for p in plain]
    return [plain[index] for index in overlapping(addresses, sizes)]
