"""Describes collective calls, and how those of different ranks disagree."""

import enum
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ringreduce._native import Refusal
from ringreduce.core.ops import ReduceOp
from ringreduce.core.roster import Roster
from ringreduce.core.terms import Terms

_VARIANTS_SHOWN = 8


class Kind(enum.IntEnum):
    """csrc/operations/operation.h has the same list."""

    ALLREDUCE = 0
    BROADCAST = 1
    ALLGATHER = 2
    REDUCESCATTER = 3
    ALLTOALL = 4
    BARRIER = 5
    JOIN = 6
    SHUTDOWN = 7
    SEND = 8
    RECV = 9


REDUCTIONS = (Kind.ALLREDUCE, Kind.REDUCESCATTER)
UNEVEN = (Kind.ALLGATHER, Kind.ALLTOALL)
FOR_TWO = (Kind.SEND, Kind.RECV)  # The root of such a call is the other rank.


def rows_of(rank: int, size: int, rows: int) -> int:
    """Return how many rows a rank gets in a reducescatter."""
    return rows // size + (rank < rows % size)


class Call(NamedTuple):
    """One rank's signature for an operation, as the engine reports it."""

    kind: int
    op: int
    root: int
    terms: Terms
    refusal: Refusal
    reason: str  # If the rank has refused the call, this is the error that it raised.
    on_gpu: bool
    tensors: tuple[tuple[str, tuple[int, ...]], ...]  # dtype and shape

    @classmethod
    def of(cls, reported: tuple[Any, ...]) -> "Call":
        kind, op, root, terms, *rest = reported
        return cls(kind, op, root, Terms(*terms), *rest)

    def describe(
        self, roster: Roster, name: str | None = None, tensor_index: int | None = None
    ) -> str:
        """If the call has several tensors, only the one at `tensor_index` is described."""
        text = Kind(self.kind).name.lower() + ("" if name is None else f" {name!r}")
        if self.refusal is not Refusal.NONE:
            bad_name = "a bad name, " if self.refusal is Refusal.NAME else ""
            return f"{text} was refused there with {bad_name}{self.reason}"
        if self.kind == Kind.JOIN:
            return text
        if self.kind in REDUCTIONS:
            text += f" ({ReduceOp(self.op).name})"
        elif self.kind == Kind.BROADCAST:
            text += f" (root_rank={roster.job_ranks[self.root]})"
        elif self.kind in FOR_TWO:
            other = f"rank {roster.job_ranks[self.root]}" if self.root < roster.size else "any rank"
            text += f" {'to' if self.kind == Kind.SEND else 'from'} {other}"
            text += "" if self.tensors else ", which raised an error there"
        if len(self.tensors) == 1:
            text += f" of {self._tensor(0)}"
        elif self.tensors:
            text += f" of {len(self.tensors)} tensors"
            if tensor_index is not None and tensor_index < len(self.tensors):
                text += f", where tensor {tensor_index} is {self._tensor(tensor_index)}"
        if self.on_gpu:
            text += " on the GPU"
        return f"{text} [{self.terms}]" if any(self.terms) else text

    def _tensor(self, index: int) -> str:
        dtype, shape = self.tensors[index]
        if self.kind in UNEVEN:
            return f"{dtype} ({', '.join(['*', *map(str, shape)])})"
        return f"{dtype} {shape}"


def explain_mismatch(calls: Sequence[Call], name: str | None, roster: Roster) -> str:
    ranks_by_call: dict[Call, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks_by_call.setdefault(call, []).append(rank)
    variants = list(ranks_by_call)
    active = [call for call in variants if call.kind != Kind.JOIN]
    columns = zip(*(call.tensors for call in active), strict=False)
    tensor_index = next((i for i, column in enumerate(columns) if len(set(column)) > 1), None)

    cause, fix = _diagnose(active, tensor_index)
    lines = [f"{cause} in {'an unnamed operation' if name is None else f'operation {name!r}'}:"]
    for call in variants[:_VARIANTS_SHOWN]:
        described = call.describe(roster, tensor_index=tensor_index)
        lines.append(f"  {roster.name(ranks_by_call[call])}: {described}")
    if len(variants) > _VARIANTS_SHOWN:
        lines.append(f"  and {len(variants) - _VARIANTS_SHOWN} more variants")
    return "\n".join([*lines, f"Nothing was written. {fix}"])


def explain_mismatch_of_two(calls: Sequence[Call], ranks: Sequence[int], roster: Roster) -> str:
    """The sender comes first."""
    cause = "A rank refused its arguments"
    if all(call.tensors for call in calls):
        is_same_type = len({(call.tensors[0][0], call.terms) for call in calls}) == 1
        cause = "Mismatched tensor shapes" if is_same_type else "Mismatched data types"
    pairs = zip(ranks, calls, strict=True)
    lines = [f"  {roster.name([rank])}: {call.describe(roster)}" for rank, call in pairs]
    fix = "Nothing was written. Pass the same shape and dtype on both ranks."
    return "\n".join([f"{cause} in a send and its recv:", *lines, fix])


def explain_bad_split(sender: int, receiver: int, sent: int, expected: int, roster: Roster) -> str:
    return (
        f"Mismatched splits in all_to_all: {roster.name([sender])} sends {sent} elements to "
        f"{roster.name([receiver])}, which expects {expected}. Nothing was written."
    )


def _diagnose(variants: list[Call], tensor_index: int | None) -> tuple[str, str]:
    def differ(field: str) -> bool:
        return len(set(map(attrgetter(field), variants))) > 1

    same_calls = "Every rank must make the same collective calls in the same order."
    if any(call.refusal is not Refusal.NONE for call in variants):
        return "A rank refused its arguments", "Correct the arguments on that rank."
    if len(variants) == 1:  # The other ranks have joined.
        return "This collective is not supported with Join", (
            "A rank that has joined takes part only in allreduce and barrier. Make this call "
            "before the first rank joins, or after join returns."
        )
    if differ("kind"):
        return "Mismatched collectives", same_calls
    if differ("on_gpu"):
        return "Mismatched CPU/GPU placement", "Use the CPU on every rank, or a GPU on each."
    if differ("terms") and all(call.terms.optimizer for call in variants):
        return "Mismatched optimizers", (
            "Every rank must step the same optimizer, at the same global step, with the same "
            "parameters. After loading a checkpoint on one rank, call broadcast_optimizer_state."
        )
    if differ("terms.scales"):
        return "Mismatched prescale or postscale factors", "Pass the same on every rank."
    if differ("terms.conversions"):
        return "Mismatched data types", "Pass the same dtype and compression on every rank."
    if differ("terms"):
        return "Mismatched calls", same_calls
    if differ("op"):
        return "Mismatched reduction operations", "Pass the same op on every rank."
    if differ("root"):
        return "Mismatched root ranks", "Pass the same root_rank on every rank."
    if tensor_index is None:
        return "Mismatched numbers of tensors", "Pass the same tensors on every rank."
    if len({call.tensors[tensor_index][0] for call in variants}) > 1:
        return "Mismatched data types", "Pass the same dtype on every rank."
    if variants[0].kind in UNEVEN and not variants[0].terms.purpose:
        return "Mismatched tensor shapes", "Only the first dimension may differ between ranks."
    return "Mismatched tensor shapes", "Pass the same shape on every rank."
