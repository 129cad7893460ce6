"""What ranks tell each other in a round, and what follows from it.

Every function here takes the notes of all ranks and nothing else, so all ranks decide alike.
"""

import enum
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple

from ringreduce.training.passes.book import Facts


class Role(enum.IntEnum):
    """Why a rank is in the round."""

    OPENING = enum.auto()  # It is amid a backward pass, and will send a second note at its end.
    PASSING = enum.auto()  # Its backward pass has ended.
    FAILED = enum.auto()  # Its backward pass has raised.
    SETTLING = enum.auto()  # It is in `synchronize` or `step`.
    LEAVING = enum.auto()  # It has joined, but has passes to hand over.


class Entry(NamedTuple):
    """One optimizer in a note."""

    terms: tuple[int, str]  # its global step and its parameters, on which ranks must agree
    layout: int  # the parameters that it has buckets for
    late: int  # gradients that were added to after they had been sent
    wants_check: bool
    facts: Facts


class Note(NamedTuple):
    role: Role
    entries: dict[str, Entry]
    settles: tuple[str, ...] = ()  # the optimizer that steps, then those that reduce for it
    is_short: bool = False  # it ran fewer passes than another rank
    is_thorough: bool = False  # it asks to compare the gradients that seem unchanged too
    report: Any = None


Notes = dict[int, Note]  # by rank, without those that have joined


def passing_ranks(notes: Notes) -> list[int]:
    return [rank for rank, note in notes.items() if note.role < Role.SETTLING]


def is_due(facts: Facts) -> bool:
    """By this rank's count, would a pass that reaches the optimizer be reduced?"""
    return 0 < facts.period <= facts.passes + 1


class Tally:
    """The notes on the optimizers that all ranks have. A rank may have dropped another sooner."""

    def __init__(self, notes: Notes) -> None:
        self.notes, self.passing = notes, passing_ranks(notes)
        self.keys = sorted(set.intersection(*(set(note.entries) for note in notes.values())))

    def _of_passes(self, key: str) -> list[Facts]:
        return [self.notes[rank].entries[key].facts for rank in self.passing]

    def is_due(self, key: str) -> bool:
        return all(map(is_due, self._of_passes(key)))

    def is_reached(self, key: str) -> bool:
        return any(each.is_reached and each.period for each in self._of_passes(key))

    def passes_after(self, key: str) -> int:
        """A pass counts for every optimizer that it has reached on any rank."""
        return 0 if self.is_due(key) else 1 + min(each.passes for each in self._of_passes(key))

    def keys_to_reduce(self) -> list[str]:
        if not self.passing:
            settled = {key for note in self.notes.values() for key in note.settles}
            return [key for key in self.keys if key in settled]
        due = [key for key in self.keys if self.is_reached(key) and self.is_due(key)]
        periods = {self._of_passes(key)[0].period for key in due}

        def is_left_behind(key: str) -> bool:
            """Earlier passes have reached it, and the program may clip after this one."""
            facts = self._of_passes(key)
            is_alike = all(each.period in periods for each in facts)
            return is_alike and any(each.has_local for each in facts) and self.is_agreed(key)

        return [key for key in self.keys if key in due or is_left_behind(key)]

    def is_agreed(self, key: str) -> bool:
        return len(set(self.terms(key).values())) == 1

    def terms(self, key: str) -> dict[int, tuple[int, str] | None]:
        """By rank. One that has joined has missed steps, unless it still has passes to give."""
        entries = {rank: note.entries.get(key) for rank, note in self.notes.items()}
        return {
            rank: entry and entry.terms
            for rank, entry in entries.items()
            if self.notes[rank].role != Role.LEAVING or not entry or entry.facts.has_local
        }


class Plan:
    """The reduction of one optimizer's gradients."""

    def __init__(self, notes: Notes, key: str) -> None:
        self.is_settling = not passing_ranks(notes)
        roles = (Role.SETTLING,) if self.is_settling else (Role.OPENING, Role.PASSING)
        # Only these go on as the program expects, and so will clip or clear the result with it.
        self.holders = [rank for rank, note in notes.items() if note.role in roles]
        self.entries = {rank: note.entries[key] for rank, note in notes.items()}

        def gives(note: Note, facts: Facts) -> bool:
            if note.role == Role.LEAVING:
                return facts.has_local
            return note.role != Role.SETTLING or self.is_settling or facts.has_news

        self.facts = {r: e.facts for r, e in self.entries.items() if gives(notes[r], e.facts)}
        self.carriers = [rank for rank, facts in self.facts.items() if facts.holders]
        self.is_weighted = any(facts.samples is not None for facts in self.facts.values())
        self.earlier_holders = max(facts.holders for facts in self.facts.values())

    def union(self, field: str) -> Any:
        return reduce(or_, (getattr(facts, field) for facts in self.facts.values()))

    @property
    def needed(self) -> int:
        """The gradients that some rank has a part of its own in, or that some holder lacks."""
        own = reduce(or_, (each.present & ~each.reduced for each in self.facts.values()))
        everywhere = reduce(and_, (self.facts[rank].reduced for rank in self.holders), -1)
        return own | int(self.union("present")) & ~everywhere

    @property
    def late(self) -> int:
        return reduce(or_, (entry.late for entry in self.entries.values()))

    def sparse(self, mask: int) -> dict[int, int]:
        """Those in `mask` that are dense on no rank."""
        dense = reduce(or_, (each.present & ~sum(each.sparse) for each in self.facts.values()))
        found = sorted(self.union("sparse").items())
        return {bit: dims for bit, dims in found if bit & mask & ~dense}

    def inheritance(self, rank: int, divisor: int) -> float:
        """The weight of the last result that this rank takes over from holders that have left."""
        if rank not in self.carriers or len(self.carriers) >= self.earlier_holders:
            return 0
        if not self.is_weighted:
            return divisor / len(self.carriers) - divisor / self.earlier_holders
        everyone = max(each.reduced_samples for each in self.facts.values())
        return (everyone - sum(each.held for each in self.facts.values())) / len(self.carriers)

    def samples(self) -> dict[int, float]:
        """By rank, with what each inherits."""
        return {r: (f.samples or 0) + self.inheritance(r, 0) for r, f in self.facts.items()}

    def share(self, rank: int, ranks: int) -> float | None:
        """This rank's part of all samples, or None if the ranks count equally."""
        if not self.is_weighted:
            return None
        samples = self.samples()
        total = sum(samples.values())
        if total and len(samples) == ranks and len(set(samples.values())) == 1:
            return None
        return samples.get(rank, 0) / (total or 1)

    def samples_held(self, rank: int) -> tuple[float, float] | None:
        """Afterwards, a holder's samples and everyone's. Holders divide up those of the others."""
        if not self.is_weighted:
            return None
        samples = self.samples()
        others = sum(count for each, count in samples.items() if each not in self.holders)
        return samples[rank] + others / len(self.holders), sum(samples.values())
