"""One optimizer's part in one round: what is sent, with what weight, and what becomes of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.ops import Average, Sum
from ringreduce.core.staging import Arithmetic
from ringreduce.torch.bucket import Bucket, make_buckets
from ringreduce.torch.compression import Compression
from ringreduce.torch.ledger import Ledger, Offer, blend, mark_reduced
from ringreduce.torch.operations import Handle, start_sparse_sum
from ringreduce.torch.slots import Slot, are_dense, grads_of, values_of


class Note(NamedTuple):
    """What a rank says of an optimizer before any gradient is sent."""

    global_step: int
    summary: str
    layout: int
    samples: float | None
    reduced_share: float
    unreduced: bool

    def once_unreduced(self) -> "Note":
        if not self.reduced_share:
            return self
        return self._replace(samples=(self.samples or 0) + self.reduced_share)


def note_of(ledger: Ledger) -> Note:
    samples = ledger.own_samples(), ledger.reduced_share(), ledger.unreduced
    return Note(ledger.global_step, ledger.slots.summary(), ledger.layout, *samples)


def disagreement(group: Group, notes: dict[int, Note | None]) -> MismatchError | None:
    """`notes` are by rank, for those that have not joined."""
    found = {rank: note and note[:2] for rank, note in notes.items()}
    if len(set(found.values())) == 1:
        return None
    lines = [
        f"  {group.roster.name(rank for rank in found if found[rank] == each)}: "
        + (f"at global step {each[0]} with {each[1]}" if each else "no such optimizer")
        for each in list(dict.fromkeys(found.values()))[:8]
    ]
    advice = (
        "Every rank must make the same optimizers, over parameters of the same names, order, "
        "shapes and layout. After loading a checkpoint on one rank, call broadcast_optimizer_state."
    )
    return MismatchError("\n".join(["Mismatched optimizers:", *lines, advice]))


class Reduction:
    def __init__(self, ledger: Ledger, group: Group, notes: dict[int, Note]) -> None:
        """The notes must agree."""
        if any(note.unreduced for note in notes.values()):
            ledger.unreduce()
            notes = {rank: note.once_unreduced() for rank, note in notes.items()}
        self._ledger, self._group, self._notes = ledger, group, notes
        self._how, self._compression = ledger.options.how, ledger.options.compression
        self._sent: list[tuple[list[Slot], list[Tensor], Callable[[], None]]] = []
        self._sparse: list[tuple[Slot, Handle]] = []
        self._is_only = False
        self._carried: dict[Slot, Tensor] = {}
        # A rank that had joined has missed changes to the buckets.
        self._uses_buckets = len({note.layout for note in notes.values()}) == 1

        self._weight, samples = 1.0, [note.samples for note in notes.values()]
        self._samples = sum(filter(None, samples))
        self._weighted = any(each is not None for each in samples)
        equal = len(samples) == group.roster.size and len(set(samples)) == 1 and self._samples
        if self._weighted and not equal:
            # Weights up to 1 cannot overflow. Equal batches need none, and cost nothing.
            self._how = replace(self._how, op=Sum)
            self._weight = (notes[group.roster.rank].samples or 0) / (self._samples or 1)
        ledger.weigh_pass()

    def send_early(self, bucket: Bucket) -> None:
        """A full one. The other ranks will then send it whole too, sooner or later."""
        if self._uses_buckets and are_dense(grads_of(bucket.params)):
            self._send(bucket)

    def send_rest(self, offers: list[Offer], is_only: bool) -> None:
        """`is_only` says that the round serves no other optimizer."""
        ledger = self._ledger
        self._dense = reduce(or_, (offer.dense for offer in offers))
        self._again = reduce(or_, (offer.again for offer in offers))
        # A gradient that is dense on any rank is so on all.
        self._dims = {b: d for o in offers for b, d in o.sparse.items() if not b & self._dense}
        late = ledger.slots.select(self._again)
        seconds = {slot: slot.param.grad for slot in late if slot.bit & ledger.again}

        rest = self._dense | (sum(self._dims) if ledger.options.sparse_as_dense else 0)
        self._is_only = is_only
        # Waiting for the last saves waking another thread.
        buckets, may_wait = self._buckets_for(rest), is_only and not late and not self._dims
        for bucket in buckets:
            self._send(bucket, may_wait and bucket is buckets[-1])
        for bucket in make_buckets(late, f"second {ledger.name}", self._compression):
            grads = [blend(None, 0, seconds.get(slot), ledger.weights[1]) for slot in bucket.slots]
            self._start(bucket, list(map(self._dense_part, bucket.slots, grads)))
        for slot in ledger.slots.select(sum(self._dims) & ~rest):
            self._send_sparse(slot)

    def _buckets_for(self, mask: int) -> list[Bucket]:
        """The usual ones where all of a bucket is wanted, and new ones for what that leaves."""
        ledger = self._ledger
        usual = ledger.buckets.values() if self._uses_buckets else ()
        # The small ones must stay in one call, which takes care of any that overlap.
        whole = [
            b for b in usual if b.mask & mask == b.mask and (not b.small or mask == ledger.layout)
        ]
        left = ledger.slots.select(mask & ~sum(bucket.mask for bucket in whole))
        buckets = whole + make_buckets(left, ledger.name, self._compression)
        return [bucket for bucket in buckets if not bucket.mask & ledger.sent]

    def _own(self, slot: Slot) -> Tensor | None:
        reduced, own = self._ledger.split(slot)
        if reduced is not None:
            self._carried[slot] = reduced
        return own

    def _dense_part(self, slot: Slot, grad: Tensor | None) -> Tensor:
        grad = blend(None, 0, grad, self._weight)
        if grad is None:
            return torch.zeros_like(slot.param)
        return grad.to_dense() if grad.is_sparse else grad

    def _send(self, bucket: Bucket, wait: bool = False) -> None:
        ledger, grads = self._ledger, grads_of(bucket.params)
        as_they_are = ledger.is_plain and self._weight == 1 and not bucket.mask & ~ledger.fired
        if not (as_they_are and (ledger.all_dense or are_dense(grads))):
            for slot in bucket.slots:
                slot.param.grad, slot.aside = self._dense_part(slot, self._own(slot)), None
            grads = grads_of(bucket.params)
        ledger.sent |= bucket.mask
        self._start(bucket, grads, wait)

    def _start(self, bucket: Bucket, grads: list[Tensor], wait: bool = False) -> None:
        self._note_faults(bucket.slots, grads)
        self._sent.append(
            (bucket.slots, grads, bucket.send(self._group, grads, self._how, wait, self._is_only))
        )

    def _note_faults(self, slots: list[Slot], grads: list[Tensor]) -> None:
        """Once they are reduced, there is no telling which rank was at fault."""
        if self._ledger.options.skip_nonfinite:
            for slot, grad in zip(slots, grads, strict=True):
                self._ledger.finite.setdefault(slot.bit, []).append(is_finite(grad))

    def _send_sparse(self, slot: Slot) -> None:
        param, own = slot.param, self._own(slot) if self._weight else None
        if own is None:
            dims = self._dims[slot.bit]
            indices = torch.empty(dims, 0, dtype=torch.int64, device=param.device)
            values = param.new_empty(0, *param.shape[dims:])
            own = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        self._note_faults([slot], [own])
        weight = self._weight / (self._group.roster.size if self._how.op is Average else 1)
        name = f"{self._ledger.name}, sparse {slot.name[:200]}"
        self._sparse.append((slot, start_sparse_sum(self._group, own, name, weight)))

    def receive(self) -> None:
        ledger = self._ledger
        for *_, finish in self._sent:
            finish()
        is_average = self._how.op is Average and len(self._notes) == self._group.roster.size
        if self._again or self._dims or self._carried or ledger.samples.reduced or ledger.displaced:
            self._assemble()
        elif ledger.all_dense and ledger.is_plain and is_average:
            ledger.mark_later()
        else:
            for _, grads, _ in self._sent:
                mark_reduced(grads)
        self._record()

    def _assemble(self) -> None:
        ledger = self._ledger
        results: dict[Slot, Tensor] = {}
        for slots, grads, _ in self._sent:
            for slot, grad in zip(slots, grads, strict=True):
                results[slot] = results[slot] + grad if slot in results else grad
        for slot in ledger.slots.select(sum(self._dims)):
            if slot in results:
                results[slot] = results[slot].to_sparse(self._dims[slot.bit])
        for slot, handle in self._sparse:
            results[slot] = handle.result()[0]

        old_weight = new_weight = 1.0
        if self._weighted and ledger.samples.reduced:
            new_weight = self._samples / (ledger.samples.reduced + self._samples)
            old_weight = 1 - new_weight
            for slot in ledger.slots:
                if slot not in results and (reduced := ledger.split(slot)[0]) is not None:
                    ledger.set_reduced(slot, reduced * old_weight)
        for slot, grad in results.items():
            total = blend(self._carried.pop(slot, None), old_weight, grad, new_weight)
            ledger.set_reduced(slot, grad if total is None else total)

    def _record(self) -> None:
        ledger = self._ledger
        ledger.reduced |= self._dense | sum(self._dims)
        ledger.samples.after_reduction(self._samples)
        ledger.has_local_passes = ledger.unreduced = False
        ledger.active_ranks, ledger.share = len(self._notes), (self._how.op, self._weight)
        if not self._uses_buckets or ledger.layout != self._dense & ~self._again:
            ledger.set_layout(self._dense & ~self._again)

    def unweighted_ranks(self, offers: dict[int, Offer]) -> list[int]:
        """Those that ran a backward pass without samples, while others gave them."""
        passes = (rank for rank, offer in offers.items() if offer.needs_samples and self._weighted)
        return [rank for rank in passes if self._notes[rank].samples is None]


class Agreement(Reduction):
    """Makes gradients that were reduced equal again, as their mean over the ranks that count."""

    def __init__(self, ledger: Ledger, group: Group, notes: dict[int, Note], weight: float) -> None:
        super().__init__(
            ledger,
            group,
            {rank: n._replace(samples=None, unreduced=False) for rank, n in notes.items()},
        )
        self._how, self._compression, self._weight = Arithmetic(Sum), Compression.none, weight
        self._uses_buckets = False

    def _own(self, slot: Slot) -> Tensor | None:
        return slot.param.grad

    def _record(self) -> None:
        pass


def is_finite(grad: Tensor) -> Tensor:
    return values_of(grad).isfinite().all()
