"""Keeps track of which of an optimizer's gradients are this rank's own, and which are reduced.

A reduced gradient carries a mark, which goes away with it however the program clears it. Before
autograd adds to such a gradient it is set aside, so that no pass is reduced twice.

Sets of parameters are bit masks, which are quick to combine and small to send.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from ringreduce.core.group import Group
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.process_sets import ProcessSet
from ringreduce.core.staging import Arithmetic
from ringreduce.torch.bridge import memory_order
from ringreduce.torch.compression import Compressor

# True until the next step. Then who took that, and the tensor's version, to see later changes by.
_MARK = "_ringreduce_reduced"


@dataclass(frozen=True)
class Options:
    how: Arithmetic
    compression: Compressor
    sparse_as_dense: bool
    skip_nonfinite: bool
    process_set: ProcessSet


@dataclass(eq=False, slots=True)
class Slot:
    param: Tensor
    name: str
    bit: int
    order: tuple[int, ...] | None = None  # of its axes in memory, unless that is the usual one
    aside: Tensor | None = None  # what its gradient was before this pass
    hooked: bool = False  # not if a newer optimizer has it too
    bucket: int = 0  # the parameters that it is sent with while backward runs


class Offer(NamedTuple):
    """The parameters for which a rank has gradients to reduce."""

    dense: int
    sparse: dict[int, int]  # the number of sparse dimensions, by bit
    again: int = 0  # that got more after they had been sent

    def __bool__(self) -> bool:
        return bool(self.dense or self.sparse)


class Ledger:
    def __init__(self, options: Options, passes_per_step: int) -> None:
        self.options = options
        self.passes_per_step = passes_per_step
        self.key = ""  # what the ranks know it by
        self.global_step = 0
        self.slots: list[Slot] = []
        self.layout = 0  # the parameters that are in buckets
        self.buckets: list[int] = []
        self.syncs = True
        self.next_samples: int | None = None
        self.active_ranks = 1  # in the last reduction
        self.share: tuple[ReduceOp, float] = options.how.op, 1  # how this rank counted in that
        self._summary = ""
        self.begin_window()
        self.end_pass()

    def begin_window(self) -> None:
        """After a step, or once the gradients are cleared."""
        self.passes = 0
        self.reduced = 0
        self.replaced = 0  # reduced, and then given a new tensor by the program
        self.behind = False  # it served a backward pass that it did not run
        self.finite: dict[int, list[Tensor]] = {}  # by bit, whether what this rank sent was
        self._weighted: bool | None = None
        self._own_samples = self.reduced_samples = 0.0

    def end_pass(self) -> None:
        self.fired = self.sent = self.again = 0
        self.any_aside = False
        self._weights: tuple[float, float] | None = None

    @property
    def group(self) -> Group | None:
        return self.options.process_set._group

    @property
    def is_plain(self) -> bool:
        """Is each gradient that this pass has reached simply this rank's own?"""
        return not self.any_aside and self._weights in (None, (1, 1))

    @property
    def new_weight(self) -> float:
        return self._weights[1] if self._weights else 1

    def set_slots(self, slots: list[Slot]) -> None:
        if [id(slot.param) for slot in slots[: len(self.slots)]] != [
            id(s.param) for s in self.slots
        ]:
            self.reduced = self.replaced = 0
        self.slots, self.layout, self.buckets, self._summary = slots, 0, [], ""

    def select(self, mask: int) -> list[Slot]:
        return [slot for slot in self.slots if slot.bit & mask]

    def summary(self) -> str:
        """Differs between ranks whose parameters do. It is made late, after any model.to(...)."""
        if not self._summary:
            made = [slot for slot in self.slots if not is_lazy(slot.param)]
            for slot in made:
                slot.order = None if slot.param.is_contiguous() else memory_order(slot.param)
            described = [
                (s.name, s.param.shape, s.param.dtype, s.param.is_cuda, s.order) for s in made
            ]
            checksum = zlib.crc32(ascii(described).encode())
            self._summary = (
                f"{len(self.slots)} parameters (checksum of their kinds: {checksum:08x})"
            )
        return self._summary

    def is_reduced(self, slot: Slot, grad: Tensor) -> bool:
        mark = getattr(grad, _MARK, None)
        if mark is None and slot.bit & self.reduced:
            self.replaced |= slot.bit
            setattr(grad, _MARK, True)
            return True
        return mark is True or (mark is not None and mark[1] == grad._version)

    def set_reduced(self, slot: Slot, grad: Tensor) -> None:
        setattr(grad, _MARK, True)
        slot.param.grad, slot.aside = grad, None

    def after_step(self) -> None:
        for slot in self.slots:
            if (grad := slot.param.grad) is not None:
                setattr(grad, _MARK, (id(self), grad._version))
        self.begin_window()
        self.next_samples = None

    def after_zeroing(self) -> None:
        for slot in self.slots:
            if (grad := slot.param.grad) is not None:
                vars(grad).pop(_MARK, None)
        self.begin_window()

    def make_way(self, slot: Slot, grad: Tensor) -> None:
        """Autograd is about to add to `grad`."""
        if slot.bit & self.sent & ~self.again:
            slot.param.grad = None
        elif not slot.bit & self.fired and (
            self.is_reduced(slot, grad) or self.next_samples is not None
        ):
            slot.aside, slot.param.grad, self.any_aside = grad, None, True

    def put_back(self) -> None:
        """Undo `make_way` wherever nothing has taken care of it."""
        for slot in self.slots if self.any_aside else ():
            if slot.aside is not None and slot.param.grad is None:
                slot.param.grad = slot.aside
            slot.aside = None
        self.end_pass()

    def offer(self, settling: bool = False) -> Offer:
        """Outside a backward pass, what is left from this optimizer's last step is new as well."""
        dense, sparse = 0, {}
        for slot in self.select(~self.sent) if self.sent else self.slots:
            grad = slot.param.grad if slot.aside is None or slot.bit & self.fired else slot.aside
            if grad is None:
                continue
            if not slot.bit & self.fired:
                mark = getattr(grad, _MARK, None)
                if mark is True or not (settling or slot.hooked):
                    continue
                # A change through `.data` would not show in the version.
                if settling and mark and mark[0] == id(self):
                    delattr(grad, _MARK)
                elif self.is_reduced(slot, grad):
                    continue
            if grad.is_sparse:
                sparse[slot.bit] = grad.sparse_dim()
            else:
                dense |= slot.bit
        return Offer(dense | self.sent, sparse, self.again)

    def split(self, slot: Slot) -> tuple[Tensor | None, Tensor | None]:
        """A parameter's gradient, as the part that is reduced already and this rank's own."""
        new = slot.param.grad if slot.bit & self.fired else None
        old = slot.param.grad if new is None and slot.aside is None else slot.aside
        old_weight, new_weight = self._weights or (1, 1)
        if old is not None and self.is_reduced(slot, old):
            return old, blend(None, 0, new, new_weight)
        return None, blend(old, old_weight, new, new_weight)

    def samples(self) -> float | None:
        """Those behind this rank's own gradients, with the present pass; None if not weighted."""
        if self.next_samples is None:
            return self._own_samples if self._weighted and not self.fired else None
        self._forget_if_cleared()
        return self._own_samples + self.next_samples

    def weigh_pass(self) -> None:
        """Before the first `split` of a pass."""
        weighted = self.next_samples is not None
        if self._weighted not in (None, weighted) and (self.fired or weighted):
            self._forget_if_cleared()
            if self._weighted is not None:
                raise ValueError("call set_samples before every backward pass of a step, or none")
        if self.next_samples is not None and self._weights is None:
            total = self.samples() or 0
            old_weight = self._own_samples / total if self._own_samples else 1
            self._weights = old_weight, self.next_samples / total if total else 0
        if self.fired or weighted:
            self._weighted = weighted

    def _forget_if_cleared(self) -> None:
        """model.zero_grad() does not tell the optimizer."""
        if self._weighted is None or self._weights:
            return
        olds = (
            s.param.grad if s.aside is None and not s.bit & self.fired else s.aside
            for s in self.slots
        )
        if not any(
            old is not None and bool((old._values() if old.is_sparse else old).any())
            for old in olds
        ):
            self._weighted, self._own_samples, self.reduced_samples = None, 0, 0

    def keep_local(self) -> None:
        """End a pass that is not reduced. Reduced gradients become this rank's share of them."""
        assert self.group
        if self.reduced_samples:
            self._forget_if_cleared()
            self._own_samples, self.reduced_samples = self.reduced_samples / self.active_ranks, 0
        self.weigh_pass()
        share = 1.0
        if not self._weighted:
            ranks = self.group.roster.size if self.options.how.op is Average else 1
            share = ranks / self.active_ranks
        if self.any_aside or self.reduced or self._weights:
            for slot in (slot for slot in self.slots if slot.hooked):
                reduced, own = self.split(slot)
                grad = blend(reduced, share * (self._weights or (1, 1))[0], own, 1)
                if grad is not None:
                    vars(grad).pop(_MARK, None)
                slot.param.grad, slot.aside = grad, None
        self._own_samples += self.next_samples or 0
        self.reduced, self.replaced, self.next_samples = 0, 0, None

    def after_reduction(self, mask: int, samples: float) -> None:
        self.reduced |= mask
        self.reduced_samples += samples
        self._own_samples, self.next_samples = 0, None

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before


def blend(
    first: Tensor | None, first_weight: float, second: Tensor | None, second_weight: float
) -> Tensor | None:
    """Neither is changed. A weight of 0 drops its tensor, which for an empty batch is often NaN."""
    parts = [
        tensor if weight == 1 else tensor.detach() * weight
        for tensor, weight in ((first, first_weight), (second, second_weight))
        if tensor is not None and weight
    ]
    if len(parts) < 2:
        return parts[0] if parts else None
    dense, other = sorted(parts, key=lambda part: part.is_sparse)
    return dense.detach() + other.detach()
