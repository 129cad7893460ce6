"""Fuses a round's allreduces, reducescatters and broadcasts into batches, one NCCL call each.

A batch is packed into scratch memory by one kernel launch, and unpacked by another. A tensor on
its own skips whichever of the two has nothing to convert. What NCCL sees must depend only on
what the ranks have compared, so never on an Item's source or result.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ringreduce.core.groups.calls import Kind, rows_of
from ringreduce.core.ops import Average, Max, Min, Product, ReduceOp, Sum
from ringreduce.gpu.forms import Form, Item, itemsize
from ringreduce.gpu.kernels import SIZES, Piece, Place, Table

# The list of addresses starts with these, and goes on with each call's sources, then its targets.
_ZERO, SCRATCH, _FIRST_TENSOR = 0, 1, 2

# From here on, two more passes over a tensor cost about as much as another NCCL call.
_LARGE_BYTES = 4 << 20
_BATCH_BYTES = 64 << 20
# Up to this length latency decides, so 16-bit floats travel as float32 and are rounded once.
_WIDENED_LENGTH = 16 << 10
_ALIGNMENT = 16
_PLANS_KEPT = 256

_HALVES = ("float16", "bfloat16")
_PARTS = {"complex64": "float32", "complex128": "float64", "bool": "uint8"}
_WIDER = {"int16": "int32", "uint16": "int32"}  # NCCL has no 16-bit integers.


class Batch(NamedTuple):
    kind: Kind
    op: ReduceOp
    root: int
    dtype: str
    length: int  # Each rank receives this many elements.
    send: Place
    receive: Place


@dataclass(frozen=True, eq=False)
class RoundPlan:
    batches: list[Batch]
    table: Table  # It has two launches for each batch, which pack and unpack it.
    scratch_size: int  # All batches use the same scratch memory, in turn.


class _Member(NamedTuple):
    """A tensor, as elements that the kernel knows."""

    form: Form
    item: Item
    source_slot: int
    target_slot: int

    def part(self, dtype: str) -> str:
        return "uint8" if self.form.kind is Kind.BROADCAST else _PARTS.get(dtype, dtype)

    @property
    def length(self) -> int:
        sent = self.item.sent
        return self.item.length * itemsize(sent) // SIZES[self.part(sent)]

    @property
    def wire(self) -> str:
        """The type in which it travels."""
        sent, op = self.part(self.item.sent), self.form.op
        if "float" in sent and op in (Min, Max):
            return f"nan_{'low' if op is Min else 'high'}{64 if sent == 'float64' else 32}"
        if sent in _HALVES and self.length <= _WIDENED_LENGTH:
            return "float32"
        return _WIDER.get(sent, sent)

    def shares(self, size: int) -> list[int]:
        """Return the length that each rank receives, or one length if all receive everything."""
        if self.form.kind is not Kind.REDUCESCATTER:
            return [self.length]
        rows = self.item.shape[0]
        return [rows_of(rank, size, rows) * (self.length // rows) for rank in range(size)]


@functools.lru_cache(_PLANS_KEPT)
def plan_for(forms: tuple[Form, ...], rank: int, size: int) -> RoundPlan:
    layouts = [_Layout(members, rank, size) for members in _fused(forms)]
    return RoundPlan(
        [layout.batch for layout in layouts],
        Table([pieces for layout in layouts for pieces in (layout.pack, layout.unpack)]),
        max((layout.scratch_size for layout in layouts), default=0),
    )


def _fused(forms: tuple[Form, ...]) -> Iterator[list[_Member]]:
    filling: dict[object, tuple[list[_Member], int]] = {}
    slot = _FIRST_TENSOR
    for form in forms:
        for index, item in enumerate(form.items):
            member = _Member(form, item, slot + index, slot + len(form.items) + index)
            wire = member.wire
            size = member.length * SIZES[wire]
            if size >= _LARGE_BYTES:
                yield [member]
            elif size:
                key = (form.kind, form.op, form.root, wire)
                members, filled = filling.get(key, ([], 0))
                if filled + size > _BATCH_BYTES:
                    yield members
                    members, filled = [], 0
                members.append(member)
                filling[key] = members, filled + size
        slot += 2 * len(form.items)
    yield from (members for members, _ in filling.values())


class _Layout:
    """One batch. In a reducescatter, scratch has a stretch for each rank, padded to the longest."""

    def __init__(self, members: list[_Member], rank: int, size: int) -> None:
        first, alone = members[0], len(members) == 1
        form, self._wire, self._size = first.form, first.wire, size
        self._own = rank if form.kind is Kind.REDUCESCATTER else 0
        self._sends = form.kind is not Kind.BROADCAST or form.root == rank
        self._dtype = f"int{self._wire[-2:]}" if self._wire.startswith("nan") else self._wire
        # NCCL's own average saves a pass over the data. But it rounds 1/N, and rules out the
        # algorithms that add inside a switch. Neither matters for two ranks.
        self._nccl_averages = alone and size <= 2 and self._wire == first.item.sent
        op = Sum if form.op is Average and not self._nccl_averages else form.op

        shares = [member.shares(size) for member in members]
        starts = [0]
        for lengths in shares:
            starts.append(starts[-1] + lengths[0] * SIZES[self._wire])
            starts[-1] += 0 if alone else -starts[-1] % _ALIGNMENT
        self._stretch = starts.pop()

        send, receive = Place(SCRATCH), Place(SCRATCH, self._own * self._stretch)
        self.pack: list[Piece] = []
        self.unpack: list[Piece] = []
        for member, lengths, start in zip(members, shares, starts, strict=True):
            self.pack += self._packing(member, lengths, start)
            self.unpack += self._unpacking(member, lengths[self._own], receive.offset + start)
        if alone and len(set(shares[0])) == 1 and first.item.source:
            send, receive = self._without_scratch(first, send, receive)

        length = self._stretch // SIZES[self._wire]
        self.batch = Batch(form.kind, op, form.root, self._dtype, length, send, receive)
        uses_scratch = SCRATCH in (send.slot, receive.slot)
        self.scratch_size = len(shares[0]) * self._stretch if uses_scratch else 0

    def _divisors(self, member: _Member) -> tuple[float, float]:
        """Return what an average is divided by before the sum, and what after it."""
        if member.form.op is not Average or self._nccl_averages:
            return 1, 1
        # A power of two divides exactly, and one of at least N keeps any partial sum finite.
        before = 1 << (self._size - 1).bit_length() if member.item.sent in _HALVES else 1
        return before, self._size / before

    def _packing(self, member: _Member, lengths: list[int], start: int) -> Iterator[Piece]:
        read = 0
        for rank, length in enumerate(lengths if self._sends else []):
            target = Place(SCRATCH, rank * self._stretch + start)
            if member.item.source is None:
                identity = Place(_ZERO, _identity(member.form.op, self._dtype))
                yield Piece(identity, "constant", target, self._dtype, length)
            elif length:
                dtype = member.part(member.item.source)
                source = Place(member.source_slot, read * SIZES[dtype])
                scale = self._divisors(member)[0], member.form.prescale
                yield Piece(source, dtype, target, self._wire, length, *scale)
            read += length

    def _unpacking(self, member: _Member, length: int, start: int) -> Iterator[Piece]:
        if member.item.result and length:
            target, dtype = Place(member.target_slot), member.part(member.item.result)
            scale = self._divisors(member)[1], member.form.postscale
            yield Piece(Place(SCRATCH, start), self._wire, target, dtype, length, *scale)

    def _without_scratch(self, member: _Member, send: Place, receive: Place) -> tuple[Place, Place]:
        """Let NCCL read and write the tensor's own memory, as far as the types allow."""
        (unpack,) = self.unpack
        if unpack.target_type == self._wire:
            receive = unpack.target
            self.unpack = [] if unpack.only_copies else [unpack._replace(source=receive)]
        if all(piece.only_copies for piece in self.pack):
            self.pack = []
            return Place(member.source_slot), receive
        if member.form.kind is Kind.REDUCESCATTER:
            return send, receive
        self.pack = [piece._replace(target=receive) for piece in self.pack]
        return receive, receive


def _identity(op: ReduceOp, dtype: str) -> int:
    """Return the value that `op` ignores, in 64 bits. Min and Max always travel as integers."""
    if op in (Min, Max):
        limits = np.iinfo(np.dtype(dtype))
        return int(limits.max if op is Min else limits.min) % 2**64
    return int(op is Product)
