"""One optimizer's part in one round: what is sent, with what weight, and what becomes of it."""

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
from ringreduce.torch import bridge
from ringreduce.torch.bucket import Transfer
from ringreduce.torch.compression import Compression
from ringreduce.torch.ledger import Ledger, Offer, Slot, blend
from ringreduce.torch.operations import Handle, start_sparse_sum

# Larger buckets save calls, and smaller ones start earlier.
_BUCKET_BYTES = 8 << 20


class Note(NamedTuple):
    """What a rank says of an optimizer before any gradient is sent."""

    global_step: int
    summary: str
    layout: int
    samples: float | None


def note_of(ledger: Ledger) -> Note:
    return Note(ledger.global_step, ledger.summary(), ledger.layout, ledger.samples())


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
        self._ledger, self._group, self._notes = ledger, group, notes
        self._how, self._compression = ledger.options.how, ledger.options.compression
        self._transfers: list[Transfer] = []
        self._sparse: list[tuple[Slot, Handle]] = []
        self._carried: dict[Slot, Tensor] = {}
        # A rank that had joined has missed changes to the buckets.
        self.uses_buckets = len({note.layout for note in notes.values()}) == 1

        self._weight, samples = 1.0, [note.samples for note in notes.values()]
        self._samples = sum(filter(None, samples))
        self._weighted = any(each is not None for each in samples)
        equal = len(samples) == group.roster.size and len(set(samples)) == 1 and self._samples
        if self._weighted and not equal:
            # Weights up to 1 cannot overflow. Equal batches need none, and cost nothing.
            self._how = replace(self._how, op=Sum)
            self._weight = (notes[group.roster.rank].samples or 0) / (self._samples or 1)
        ledger.weigh_pass()

    def send_bucket(self, mask: int) -> None:
        """Every rank sends a bucket whole if any has all of it, sooner or later."""
        slots = self._ledger.select(mask)
        self._send(f"from {slots[0].name[:200]}", slots)
        self._ledger.sent |= mask

    def send_rest(self, offers: list[Offer]) -> None:
        ledger = self._ledger
        self._dense = reduce(or_, (offer.dense for offer in offers))
        self._again = reduce(or_, (offer.again for offer in offers))
        # A gradient that is dense on any rank is so on all.
        self._dims = {b: d for o in offers for b, d in o.sparse.items() if not b & self._dense}
        late = ledger.select(self._again)
        seconds = [slot.param.grad if slot.bit & ledger.again else None for slot in late]

        rest = self._dense | (sum(self._dims) if ledger.options.sparse_as_dense else 0)
        for bucket in ledger.buckets if self.uses_buckets else ():
            if bucket & self._dense and not bucket & ledger.sent:
                self.send_bucket(bucket & self._dense)
        for slots in _by_device(ledger.select(rest & ~ledger.sent)):
            self._send(f"from {slots[0].name[:200]}", slots)
        for slot, second in zip(late, seconds, strict=True):
            weighed = blend(None, 0, second, ledger.new_weight)
            self._transfer(
                f"again {slot.bit.bit_length()}", [slot], [self._dense_part(slot, weighed)]
            )
        for slot in ledger.select(sum(self._dims) & ~rest):
            self._send_sparse(slot)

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

    def _send(self, label: str, slots: list[Slot]) -> None:
        grads = []
        is_plain = self._ledger.is_plain and self._weight == 1
        fired = self._ledger.fired
        for slot in slots:
            grad = slot.param.grad
            if not (is_plain and slot.bit & fired) or grad is None or grad.is_sparse:
                grad = slot.param.grad = self._dense_part(slot, self._own(slot))
                slot.aside = None
            grads.append(grad)
        self._transfer(label, slots, grads)

    def _transfer(self, label: str, slots: list[Slot], grads: list[Tensor]) -> None:
        if self._ledger.options.skip_nonfinite:  # afterwards, there is no telling who was at fault
            for slot, grad in zip(slots, grads, strict=True):
                self._ledger.finite.setdefault(slot.bit, []).append(is_finite(grad))
        name = f"gradients of {self._ledger.key} {label}"
        self._transfers.append(
            Transfer(self._group, name, slots, grads, self._how, self._compression)
        )

    def _send_sparse(self, slot: Slot) -> None:
        param, own = slot.param, self._own(slot) if self._weight else None
        if own is None:
            dims = self._dims[slot.bit]
            indices = torch.empty(dims, 0, dtype=torch.int64, device=param.device)
            values = param.new_empty(0, *param.shape[dims:])
            own = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
        if self._ledger.options.skip_nonfinite:
            self._ledger.finite.setdefault(slot.bit, []).append(is_finite(own))
        weight = self._weight / (self._group.roster.size if self._how.op is Average else 1)
        name = f"gradients of {self._ledger.key} sparse {slot.bit.bit_length()}"
        self._sparse.append((slot, start_sparse_sum(self._group, own, name, weight)))

    def receive(self) -> None:
        ledger = self._ledger
        results: dict[Slot, Tensor] = {}
        for transfer in self._transfers:
            transfer.finish()
            for slot, grad in zip(transfer.slots, transfer.grads, strict=True):
                results[slot] = results[slot] + grad if slot in results else grad
        for slot in ledger.select(sum(self._dims)) if self._dims else ():
            if slot in results:
                results[slot] = results[slot].to_sparse(self._dims[slot.bit])
        for slot, handle in self._sparse:
            results[slot] = handle.result()[0]

        old_weight = new_weight = 1.0
        if self._weighted and ledger.reduced_samples:
            new_weight = self._samples / (ledger.reduced_samples + self._samples)
            old_weight = 1 - new_weight
            for slot in ledger.slots:
                if slot not in results and (reduced := ledger.split(slot)[0]) is not None:
                    ledger.set_reduced(slot, reduced * old_weight)
        for slot, grad in results.items():
            if self._carried or new_weight != 1:
                total = blend(self._carried.pop(slot, None), old_weight, grad, new_weight)
                grad = grad if total is None else total
            ledger.set_reduced(slot, grad)
        self._record()

    def _record(self) -> None:
        ledger = self._ledger
        ledger.after_reduction(self._dense | sum(self._dims), self._samples)
        ledger.active_ranks, ledger.share = len(self._notes), (self._how.op, self._weight)
        if not self.uses_buckets or ledger.layout != self._dense & ~self._again:
            _make_buckets(ledger, self._dense & ~self._again)

    def unweighted_ranks(self, offers: dict[int, Offer]) -> list[int]:
        """Those that sent gradients without samples, while others gave them."""
        notes = self._notes.items() if self._weighted else ()
        return [rank for rank, note in notes if note.samples is None and offers.get(rank)]


class Agreement(Reduction):
    """Makes gradients that were reduced equal again, as their mean over the ranks that count."""

    def __init__(self, ledger: Ledger, group: Group, notes: dict[int, Note], weight: float) -> None:
        super().__init__(
            ledger, group, {rank: n._replace(samples=None) for rank, n in notes.items()}
        )
        self._how, self._compression, self._weight = Arithmetic(Sum), Compression.none, weight
        self.uses_buckets = False

    def _own(self, slot: Slot) -> Tensor | None:
        return slot.param.grad

    def _record(self) -> None:
        pass


def is_finite(grad: Tensor) -> Tensor:
    return (grad._values() if grad.is_sparse else grad).isfinite().all()


def _by_device(slots: list[Slot]) -> list[list[Slot]]:
    parts = ([s for s in slots if bridge.is_cuda(s.param) == on_gpu] for on_gpu in (False, True))
    return [part for part in parts if part]


def _make_buckets(ledger: Ledger, mask: int) -> None:
    """Of the parameters that were used, last first, which is about the order of backward."""
    ledger.layout, ledger.buckets = mask, []
    for slot in ledger.slots:
        slot.bucket = 0
    for slots in _by_device(ledger.select(mask)):
        filling: list[Slot] = []
        size = 0
        for slot in reversed(slots):
            filling.append(slot)
            size += slot.param.numel() * slot.param.element_size()
            if size >= _BUCKET_BYTES or slot is slots[0]:
                ledger.buckets.append(sum(each.bit for each in filling))
                for each in filling:
                    each.bucket = ledger.buckets[-1]
                filling, size = [], 0
