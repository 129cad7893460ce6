"""What ranks tell each other of an optimizer when a round opens, and whether they agree."""

from typing import NamedTuple

from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.torch.ledger import Ledger


class Note(NamedTuple):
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
