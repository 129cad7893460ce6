"""Keeps track of which of an optimizer's gradients are this rank's own, and which are reduced.

A reduced gradient carries a mark, which goes away with it however the program clears it. Before
autograd adds to such a gradient it is set aside, so that no pass is reduced twice.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ringreduce.core.compression import Compressor
from ringreduce.core.group import Group
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.process_sets import ProcessSet
from ringreduce.core.staging import Arithmetic
from ringreduce.torch.bucket import Bucket, make_buckets
from ringreduce.torch.samples import Samples
from ringreduce.torch.slots import Slot, Slots, are_dense, grads_of, values_of

# True until the next step. Then who took that, and the tensor's version, to see later changes by.
_MARK = "_ringreduce_reduced"


@dataclass(frozen=True)
class Options:
    how: Arithmetic
    compression: Compressor
    sparse_as_dense: bool
    skip_nonfinite: bool
    process_set: ProcessSet


class Offer(NamedTuple):
    """The parameters for which a rank has gradients to reduce."""

    dense: int
    sparse: dict[int, int]  # the number of sparse dimensions, by bit
    again: int = 0  # that got more after they had been sent
    needs_samples: bool = True  # if others give them; not if it is idle, or set by hand

    def __bool__(self) -> bool:
        return bool(self.dense or self.sparse)


class Ledger:
    def __init__(self, options: Options, passes_per_step: int) -> None:
        self.options = options
        self.passes_per_step = passes_per_step
        self.key = ""  # what the ranks know it by
        self.global_step = 0
        self.slots = Slots([], {})
        self.layout = 0  # the parameters that are in buckets
        self.buckets: dict[int, Bucket] = {}  # by mask
        self.syncs = True
        self.is_relaxed = False  # no backward pass reduces
        self.samples = Samples()
        self.active_ranks = 1  # in the last reduction
        self.share: tuple[ReduceOp, float] = options.how.op, 1  # how this rank counted in that
        self.begin_window()
        self.end_pass()

    def begin_window(self) -> None:
        """After a step, or once the gradients are cleared."""
        self.passes = 0
        self.has_local_passes = self.unreduced = False  # since the last reduction
        self.reduced = 0
        self._unmarked: list[Tensor] = []  # every gradient, if all are reduced and none marked yet
        self.replaced = 0  # reduced, and then given a new tensor by the program
        self.ran_a_reduction = False  # in a backward pass of its own
        self.behind = False  # it served a backward pass that it did not run
        self.finite: dict[int, list[Tensor]] = {}  # by bit, whether what this rank sent was
        self.samples.forget()

    def end_pass(self) -> None:
        self.fired = self.sent = self.again = 0
        self.any_aside = False
        self.only_counts = False  # no parameter had a gradient when this pass began
        self.all_dense: list[Tensor] = []  # the gradients, if it gave every parameter a dense one
        self.displaced = False  # a gradient was taken from its parameter after it was sent
        self.samples.weights = None

    @property
    def group(self) -> Group | None:
        return self.options.process_set._group

    @property
    def terms(self) -> object:
        """Equal for optimizers of which one can reduce for the other."""
        return self if self.is_relaxed else (self.options, self.passes_per_step)

    @property
    def is_plain(self) -> bool:
        """Is each gradient that this pass has reached simply this rank's own?"""
        return not self.any_aside and self.weights == (1, 1)

    @property
    def weights(self) -> tuple[float, float]:
        """Of this rank's older gradients, and of this pass's."""
        return self.samples.weights or (1, 1)

    @property
    def name(self) -> str:
        return f"gradients of {self.key}"

    def set_slots(self, slots: Slots) -> None:
        if not all(map(operator.is_, slots.params, self.slots.params)):  # their bits have moved
            self.reduced = self.replaced = 0
        self._catch_up_marks()
        self.slots = slots
        self.set_layout(0)

    def set_layout(self, mask: int) -> None:
        self.layout = mask
        buckets = make_buckets(self.slots.select(mask), self.name, self.options.compression)
        self.buckets = {bucket.mask: bucket for bucket in buckets}
        for slot in self.slots:
            slot.bucket = 0
        for bucket in (bucket for bucket in buckets if not bucket.small):
            for slot in bucket.slots:
                slot.bucket = bucket.mask

    def is_reduced(self, slot: Slot, grad: Tensor) -> bool:
        self._catch_up_marks()
        mark = getattr(grad, _MARK, None)
        if mark is None and slot.bit & self.reduced:
            self.replaced |= slot.bit
            setattr(grad, _MARK, True)
            return True
        return mark is True or (mark is not None and mark[1] == grad._version)

    def set_reduced(self, slot: Slot, grad: Tensor) -> None:
        mark_reduced([grad])
        slot.param.grad, slot.aside = grad, None

    def mark_later(self) -> None:
        """For a plain average of `all_dense`. Most likely, a step follows and nobody looks."""
        self._unmarked = self.all_dense

    def _catch_up_marks(self) -> None:
        mark_reduced(self._unmarked)
        self._unmarked = []

    def after_step(self) -> None:
        own = id(self)
        # A plain average that is averaged again stays what it is, so it needs no mark from now on.
        for grad in () if self._unmarked else grads_of(self.slots.params):
            if grad is not None:
                setattr(grad, _MARK, (own, grad._version))
        self.begin_window()
        self.samples.next = None

    def after_zeroing(self, to_none: bool) -> None:
        for grad in () if to_none else grads_of(self.slots.params):
            if grad is not None:
                vars(grad).pop(_MARK, None)
        self.begin_window()

    def make_way(self, slot: Slot, grad: Tensor) -> None:
        """Autograd is about to add to `grad`."""
        if slot.bit & self.sent & ~self.again:
            slot.param.grad, self.displaced = None, True
        elif not slot.bit & self.fired and (
            self.is_reduced(slot, grad) or self.samples.next is not None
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
        grads = grads_of(self.slots.params)
        # The two usual cases, which cost less than the loop.
        if self.fired == self.slots.mask and not self.again and are_dense(grads):
            self.all_dense = grads
            return Offer(self.fired, {})
        if settling and self._unmarked and all(map(operator.is_, grads, self._unmarked)):
            return Offer(0, {})

        self._catch_up_marks()
        dense, sparse = 0, {}
        for slot in self.slots.select(~self.sent):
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
        return Offer(
            dense | self.sent,
            sparse,
            self.again,
            bool(self.fired) or self.samples.weighted is False,
        )

    def split(self, slot: Slot) -> tuple[Tensor | None, Tensor | None]:
        """A parameter's gradient, as the part that is reduced already and this rank's own."""
        new = slot.param.grad if slot.bit & self.fired else None
        old = self._old(slot)
        old_weight, new_weight = self.weights
        if old is not None and self.is_reduced(slot, old):
            return old, blend(None, 0, new, new_weight)
        return None, blend(old, old_weight, new, new_weight)

    def own_samples(self) -> float | None:
        return self.samples.total(bool(self.fired), self.is_cleared)

    def weigh_pass(self) -> None:
        """Before the first `split` of a pass."""
        self.samples.weigh(bool(self.fired), self.is_cleared)

    def reduced_share(self) -> float:
        """The samples that `unreduce` would add to this rank's own."""
        return self.samples.share(self.active_ranks, self.is_cleared)

    def _old(self, slot: Slot) -> Tensor | None:
        """The gradient from before this pass, unless the pass has been added to it."""
        return slot.param.grad if slot.aside is None and not slot.bit & self.fired else slot.aside

    def is_cleared(self) -> bool:
        """Was there no gradient but zeros before this pass?"""
        olds = (old for old in map(self._old, self.slots) if old is not None)
        return not any(values_of(old).any() for old in olds)

    def unreduce(self) -> None:
        """Make reduced gradients this rank's share of them, to be reduced again with what follows.

        Once one rank has, all must before the next reduction.
        """
        assert self.group
        factor = 1.0
        if not self.samples.take_share(self.active_ranks, self.is_cleared):
            divisor = self.group.roster.size if self.options.how.op is Average else 1
            factor = divisor / self.active_ranks
        for slot in self.slots if self.any_aside or self.reduced else ():
            old = self._old(slot)
            if old is not None and slot.hooked and self.is_reduced(slot, old):
                share = old if factor == 1 else old.detach() * factor
                vars(share).pop(_MARK, None)
                if slot.aside is None:
                    slot.param.grad = share
                else:
                    slot.aside = share
                self.unreduced = True
        self.reduced, self.replaced, self._unmarked = 0, 0, []

    def keep_local(self) -> None:
        """End a pass that is not reduced."""
        self.unreduce()
        self.weigh_pass()
        for slot in () if self.is_plain else self.slots:
            if slot.hooked:
                slot.param.grad, slot.aside = self.split(slot)[1], None
        self.samples.after_local_pass()
        self.has_local_passes = True

    @contextmanager
    def not_syncing(self) -> Iterator[None]:
        before, self.syncs = self.syncs, False
        try:
            yield
        finally:
            self.syncs = before


def mark_reduced(grads: list[Tensor]) -> None:
    for grad in grads:
        setattr(grad, _MARK, True)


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
