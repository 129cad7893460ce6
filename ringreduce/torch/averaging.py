"""One optimizer's part in one round: what is sent, with what weight, and what becomes of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from ringreduce.core.group import Group
from ringreduce.core.ops import Average, Sum
from ringreduce.core.staging import Arithmetic
from ringreduce.torch.bucket import Bucket, make_buckets
from ringreduce.torch.compression import Compression
from ringreduce.torch.ledger import Ledger, Offer, blend, mark_reduced
from ringreduce.torch.notes import Note
from ringreduce.torch.operations import Handle, result_of, start_sparse_sum
from ringreduce.torch.slots import Slot, are_dense, grads_of, is_finite


class _Transfers:
    """An optimizer's gradients on their way, in each of which this rank has one weight."""

    def __init__(self, ledger: Ledger, group: Group, how: Arithmetic, weight: float) -> None:
        self._ledger, self._group, self.how, self.weight = ledger, group, how, weight
        self._dense: list[tuple[list[Slot], list[Tensor], Callable[[], None]]] = []
        self._sparse: list[tuple[Slot, Handle]] = []

    def dense_part(self, slot: Slot, grad: Tensor | None) -> Tensor:
        grad = blend(None, 0, grad, self.weight)
        if grad is None:
            return torch.zeros_like(slot.param)
        return grad.to_dense() if grad.is_sparse else grad

    def send_dense(self, bucket: Bucket, parts: list[Tensor], wait: bool, is_only: bool) -> None:
        self._note_faults(bucket.slots, parts)
        finish = bucket.send(self._group, parts, self.how, wait, is_only)
        self._dense.append((bucket.slots, parts, finish))

    def send_sparse(self, slot: Slot, grad: Tensor | None, dims: int) -> None:
        param = slot.param
        if grad is None:
            indices = torch.empty(dims, 0, dtype=torch.int64, device=param.device)
            values = param.new_empty(0, *param.shape[dims:])
            grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        self._note_faults([slot], [grad])
        weight = self.weight / (self._group.roster.size if self.how.op is Average else 1)
        name = f"{self._ledger.name}, sparse {slot.name[:200]}"
        self._sparse.append((slot, start_sparse_sum(self._group, grad, name, weight)))

    def _note_faults(self, slots: list[Slot], grads: list[Tensor]) -> None:
        """Once they are reduced, there is no telling which rank was at fault."""
        if self._ledger.options.skip_nonfinite:
            for slot, grad in zip(slots, grads, strict=True):
                self._ledger.finite.setdefault(slot.bit, []).append(is_finite(grad))

    def finish_dense(self) -> None:
        """Afterwards, the parts that were sent hold their results."""
        for *_, finish in self._dense:
            finish()

    def mark_dense(self) -> None:
        for _, parts, _ in self._dense:
            mark_reduced(parts)

    def results(self, sparse: dict[int, int]) -> dict[Slot, Tensor]:
        """After `finish_dense`. Those in `sparse` are that again, however they travelled."""
        results: dict[Slot, Tensor] = {}
        for slots, parts, _ in self._dense:
            for slot, part in zip(slots, parts, strict=True):
                results[slot] = results[slot] + part if slot in results else part
        for slot in self._ledger.slots.select(sum(sparse)):
            if slot in results:
                results[slot] = results[slot].to_sparse(sparse[slot.bit])
        for slot, handle in self._sparse:
            results[slot] = result_of(handle)[0]
        return results


class Reduction:
    def __init__(self, ledger: Ledger, group: Group, notes: dict[int, Note]) -> None:
        """The notes must agree."""
        if any(note.unreduced for note in notes.values()):
            ledger.unreduce()
            notes = {rank: note.once_unreduced() for rank, note in notes.items()}
        self._ledger, self._group, self._notes = ledger, group, notes
        self._offered: Offer  # by any rank; known from `send_rest` on
        self._carried: dict[Slot, Tensor] = {}  # the parts that were reduced already
        # A rank that had joined has missed changes to the buckets.
        self._uses_buckets = len({note.layout for note in notes.values()}) == 1

        how, weight, samples = ledger.options.how, 1.0, [note.samples for note in notes.values()]
        self._samples = sum(filter(None, samples))
        self._weighted = any(each is not None for each in samples)
        equal = len(samples) == group.roster.size and len(set(samples)) == 1 and self._samples
        if self._weighted and not equal:
            # Weights up to 1 cannot overflow. Equal batches need none, and cost nothing.
            how = replace(how, op=Sum)
            weight = (notes[group.roster.rank].samples or 0) / (self._samples or 1)
        self._transfers = _Transfers(ledger, group, how, weight)
        ledger.weigh_pass()

    def send_early(self, bucket: Bucket) -> None:
        """A full one. The other ranks will then send it whole too, sooner or later."""
        if self._uses_buckets and are_dense(grads_of(bucket.params)):
            self._send(bucket, wait=False, is_only=False)

    def send_rest(self, offers: list[Offer], is_only: bool) -> None:
        """`is_only` says that the round serves no other optimizer."""
        ledger, transfers = self._ledger, self._transfers
        offered = self._offered = _union(offers)
        late = ledger.slots.select(offered.again)
        seconds = {slot: slot.param.grad for slot in late if slot.bit & ledger.again}

        dense = _sent_dense(ledger, offered)
        # Waiting for the last saves waking another thread.
        buckets, may_wait = self._buckets_for(dense), is_only and not late and not offered.sparse
        for bucket in buckets:
            self._send(bucket, may_wait and bucket is buckets[-1], is_only)
        for bucket in make_buckets(late, f"second {ledger.name}", ledger.options.compression):
            grads = [blend(None, 0, seconds.get(slot), ledger.weights[1]) for slot in bucket.slots]
            parts = list(map(transfers.dense_part, bucket.slots, grads))
            transfers.send_dense(bucket, parts, wait=False, is_only=is_only)
        for slot in ledger.slots.select(sum(offered.sparse) & ~dense):
            own = self._own(slot) if transfers.weight else None
            transfers.send_sparse(slot, own, offered.sparse[slot.bit])

    def _buckets_for(self, mask: int) -> list[Bucket]:
        """The usual ones where all of a bucket is wanted, and new ones for what that leaves."""
        ledger = self._ledger
        usual = ledger.buckets.values() if self._uses_buckets else ()
        # The small ones must stay in one call, which takes care of any that overlap.
        whole = [
            b for b in usual if b.mask & mask == b.mask and (not b.small or mask == ledger.layout)
        ]
        left = ledger.slots.select(mask & ~sum(bucket.mask for bucket in whole))
        buckets = whole + make_buckets(left, ledger.name, ledger.options.compression)
        return [bucket for bucket in buckets if not bucket.mask & ledger.sent]

    def _own(self, slot: Slot) -> Tensor | None:
        reduced, own = self._ledger.split(slot)
        if reduced is not None:
            self._carried[slot] = reduced
        return own

    def _send(self, bucket: Bucket, wait: bool, is_only: bool) -> None:
        ledger, transfers, grads = self._ledger, self._transfers, grads_of(bucket.params)
        as_they_are = ledger.is_plain and transfers.weight == 1 and not bucket.mask & ~ledger.fired
        if not (as_they_are and (ledger.all_dense or are_dense(grads))):
            for slot in bucket.slots:
                slot.param.grad, slot.aside = transfers.dense_part(slot, self._own(slot)), None
            grads = grads_of(bucket.params)
        ledger.sent |= bucket.mask
        transfers.send_dense(bucket, grads, wait, is_only)

    def receive(self) -> None:
        ledger, transfers, offered = self._ledger, self._transfers, self._offered
        transfers.finish_dense()
        is_average = transfers.how.op is Average and len(self._notes) == self._group.roster.size
        adds_to_earlier = self._carried or ledger.samples.reduced
        if offered.again or offered.sparse or adds_to_earlier or ledger.displaced:
            self._assemble(transfers.results(offered.sparse))
        elif ledger.all_dense and ledger.is_plain and is_average:
            ledger.mark_later()
        else:
            transfers.mark_dense()
        self._record()

    def _assemble(self, results: dict[Slot, Tensor]) -> None:
        ledger = self._ledger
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
        ledger, transfers, offered = self._ledger, self._transfers, self._offered
        ledger.reduced |= offered.dense | sum(offered.sparse)
        ledger.samples.after_reduction(self._samples)
        ledger.has_local_passes = ledger.unreduced = False
        ledger.active_ranks, ledger.share = len(self._notes), (transfers.how.op, transfers.weight)
        layout = offered.dense & ~offered.again
        if not self._uses_buckets or ledger.layout != layout:
            ledger.set_layout(layout)

    def unweighted_ranks(self, offers: dict[int, Offer]) -> list[int]:
        """Those that ran a backward pass without samples, while others gave them."""
        passes = (rank for rank, offer in offers.items() if offer.needs_samples and self._weighted)
        return [rank for rank in passes if self._notes[rank].samples is None]


def equalize(ledger: Ledger, group: Group, offers: list[Offer], weight: float) -> None:
    """Make gradients that were reduced equal again, as their weighted sum over the ranks."""
    offered, transfers = _union(offers), _Transfers(ledger, group, Arithmetic(Sum), weight)
    dense = _sent_dense(ledger, offered)
    buckets = make_buckets(ledger.slots.select(dense), ledger.name, Compression.none)
    for bucket in buckets:
        for slot in bucket.slots:
            slot.param.grad = transfers.dense_part(slot, slot.param.grad)
        wait = bucket is buckets[-1] and not offered.sparse
        transfers.send_dense(bucket, grads_of(bucket.params), wait, is_only=True)
    for slot in ledger.slots.select(sum(offered.sparse) & ~dense):
        transfers.send_sparse(slot, slot.param.grad, offered.sparse[slot.bit])
    transfers.finish_dense()
    transfers.mark_dense()
    if offered.sparse:
        for slot, grad in transfers.results(offered.sparse).items():
            ledger.set_reduced(slot, grad)


def _union(offers: list[Offer]) -> Offer:
    """A gradient that is dense on any rank is so on all."""
    dense = reduce(or_, (offer.dense for offer in offers))
    sparse = {bit: dims for each in offers for bit, dims in each.sparse.items() if not bit & dense}
    return Offer(dense, sparse, reduce(or_, (offer.again for offer in offers)))


def _sent_dense(ledger: Ledger, offered: Offer) -> int:
    return offered.dense | (sum(offered.sparse) if ledger.options.sparse_as_dense else 0)
