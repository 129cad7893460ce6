"""Describes collective calls, and how those of different ranks disagree."""

from collections.abc import Sequence
from typing import NamedTuple

from ringreduce.core.ops import ReduceOp
from ringreduce.core.roster import Roster

_VARIANTS_SHOWN = 8


class Call(NamedTuple):
    """One rank's signature for an operation, as the engine reports it."""

    kind: str
    op: int
    root: int
    detail: str
    refused: bool
    tensors: tuple[tuple[str, tuple[int, ...]], ...]  # dtype and shape

    def describe(self, tensor_index: int | None = None) -> str:
        """Of a group, only the tensor at `tensor_index` is spelt out."""
        if self.refused:
            return f"{self.kind} was refused there with {self.detail}"
        text = self.kind
        if self.kind == "allreduce":
            text += f"({ReduceOp(self.op).name})"
        elif self.kind == "broadcast":
            text += f"(root_rank={self.root})"
        if len(self.tensors) == 1:
            text += f" of {self._tensor(0)}"
        elif self.tensors:
            text += f" of {len(self.tensors)} tensors"
            if tensor_index is not None and tensor_index < len(self.tensors):
                text += f", where tensor {tensor_index} is {self._tensor(tensor_index)}"
        return f"{text} [{self.detail}]" if self.detail else text

    def _tensor(self, index: int) -> str:
        dtype, shape = self.tensors[index]
        if self.kind == "allgather":
            return f"{dtype} ({', '.join(['*', *map(str, shape)])})"
        return f"{dtype} {shape}"


def explain_mismatch(calls: Sequence[Call], name: str | None, roster: Roster) -> str:
    ranks_by_call: dict[Call, list[int]] = {}
    for rank, call in enumerate(calls):
        ranks_by_call.setdefault(call, []).append(rank)
    variants = list(ranks_by_call)
    columns = zip(*(call.tensors for call in variants), strict=False)
    tensor_index = next((i for i, column in enumerate(columns) if len(set(column)) > 1), None)

    cause, fix = _diagnose(variants, tensor_index)
    lines = [f"{cause} in {'an unnamed operation' if name is None else f'operation {name!r}'}:"]
    for call in variants[:_VARIANTS_SHOWN]:
        lines.append(f"  {roster.name(ranks_by_call[call])}: {call.describe(tensor_index)}")
    if len(variants) > _VARIANTS_SHOWN:
        lines.append(f"  and {len(variants) - _VARIANTS_SHOWN} more variants")
    return "\n".join([*lines, f"Nothing was written. {fix}"])


def _diagnose(variants: list[Call], tensor_index: int | None) -> tuple[str, str]:
    def differ(field: str) -> bool:
        return len({getattr(call, field) for call in variants}) > 1

    same_calls = "Every rank must make the same collective calls in the same order."
    if any(call.refused for call in variants):
        return "A rank refused its arguments", "Correct the arguments on that rank."
    if differ("kind"):
        return "Mismatched collectives", same_calls
    if differ("detail"):
        if all("global step" in call.detail for call in variants):
            return "Mismatched optimizers", (
                "Every rank must be at the same global step, with the same parameters. After "
                "loading a checkpoint on one rank, call broadcast_optimizer_state."
            )
        return "Mismatched calls", same_calls
    if differ("op"):
        return "Mismatched reduction operations", "Pass the same op on every rank."
    if differ("root"):
        return "Mismatched root ranks", "Pass the same root_rank on every rank."
    if tensor_index is None:
        return "Mismatched numbers of tensors", "Pass the same tensors on every rank."
    if len({call.tensors[tensor_index][0] for call in variants}) > 1:
        return "Mismatched data types", "Pass the same dtype on every rank."
    if variants[0].kind == "allgather":
        return "Mismatched tensor shapes", "Only the first dimension may differ between ranks."
    return "Mismatched tensor shapes", "Pass the same shape on every rank."
