"""The *notes* that ranks exchange in a meeting, and the decisions that follow from them.

Decisions depend on all ranks' notes and nothing else, so all ranks decide alike. A steady loop
writes the same notes at every step, so they are cached. In a reduction, *givers* contribute
gradients, *holders* keep the result, and *carriers* are givers that held the previous result.
"""

import enum
import functools
from collections.abc import Iterable
from operator import and_, or_
from typing import NamedTuple

from ringreduce.training.passes.book import Facts


class Role(enum.IntEnum):
    """Why a rank is in the meeting."""

    OPENING = enum.auto()  # It is amid a backward pass, and will send a second note at its end.
    PASSING = enum.auto()  # Its backward pass has ended.
    FAILED = enum.auto()  # Its backward pass has raised.
    SETTLING = enum.auto()  # It is in `synchronize` or `step`.
    LEAVING = enum.auto()  # It has joined, but has passes to hand over.


class Entry(NamedTuple):
    key: str
    layout: int  # a mask of the parameters that are in buckets
    late: int  # These gradients were added to after they had been sent.
    wants_check: bool
    facts: Facts


class Note(NamedTuple):
    role: Role
    entries: tuple[Entry, ...]
    settles: tuple[str, ...] = ()  # the optimizer that steps, then those that reduce for it
    is_short: bool = False  # This rank ran fewer passes than another.
    is_thorough: bool = False  # Gradients that seem unchanged are to be compared too.


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(or_, masks, 0)


class ReductionPlan:
    def __init__(self, notes: dict[int, Note], entries: dict[int, Entry]) -> None:
        roles = {rank: note.role for rank, note in notes.items()}
        self.is_settling = min(roles.values()) == Role.SETTLING
        staying = (Role.SETTLING,) if self.is_settling else (Role.OPENING, Role.PASSING)
        # Only these ranks return to the code that clips or clears the result, so only they keep it.
        self.holders = [rank for rank, role in roles.items() if role in staying]
        self.present = {rank: entry.facts.present for rank, entry in entries.items()}

        def gives(role: Role, facts: Facts) -> bool:
            if role == Role.LEAVING:
                return facts.has_local
            return role != Role.SETTLING or self.is_settling or facts.has_news

        self.givers = {r: each.facts for r, each in entries.items() if gives(roles[r], each.facts)}
        facts = self.givers.values()
        self.carriers = [rank for rank, each in self.givers.items() if each.holders]
        self.earlier_holders = max(each.holders for each in facts)
        self.has_lost_holders = len(self.carriers) < self.earlier_holders
        self.is_weighted = any(each.samples is not None for each in facts)

        # A gradient is needed if some rank has a part of its own in it, or some holder lacks it.
        everywhere = functools.reduce(and_, (self.givers[r].reduced for r in self.holders), -1)
        self.needed = _union(each.present & ~(each.reduced & everywhere) for each in facts)
        self.doubtful = _union(each.doubtful for each in facts)
        is_thorough = self.is_settling and any(note.is_thorough for note in notes.values())
        self.compared = self.doubtful | _union(each.reduced for each in facts) * is_thorough
        self.late = _union(entry.late for entry in entries.values())
        dense = _union(each.present & ~sum(bit for bit, _ in each.sparse) for each in facts)
        sparse = sorted(pair for each in facts for pair in each.sparse)
        self.sparse = {bit: dims for bit, dims in sparse if not bit & dense}

        # A rank that had joined has missed changes to the buckets, and has no part in checks.
        self.has_same_buckets = len({entry.layout for entry in entries.values()}) == 1
        self.wants_check = any(
            e.wants_check for r, e in entries.items() if roles[r] != Role.LEAVING
        )
        self.has_content = any(each.has_content for each in facts)
        # With samples the result may be zeros, and taking those for cleared would lose the samples.
        if not self.is_weighted:
            self.has_content |= not self.is_settling or any(each.is_written for each in facts)
        self.lacks_samples = any(each.unweighted for each in facts)
        has_new_batch = any(each.has_new_batch for each in facts)
        self.unweighted = [
            rank
            for rank, each in self.givers.items()
            if (each.unweighted and self.is_weighted) or (each.has_old_batch and has_new_batch)
        ]
        self.has_lost_track = self.has_lost_holders and any(each.changed_kept for each in facts)
        self.changed_early = self.is_settling and any(each.changed_local for each in facts)
        is_as_before = self.carriers == self.holders == list(notes) and not self.has_lost_holders
        has_work = self.needed or self.compared or any(each.has_news for each in facts)
        self.is_idle = is_as_before and not has_work

    def inheritance(self, rank: int, divisor: int) -> float:
        """Return the weight of the last result that `rank` takes over from departed holders."""
        if not self.has_lost_holders or rank not in self.carriers:
            return 0
        if not self.is_weighted:
            return divisor / len(self.carriers) - divisor / self.earlier_holders
        everyone = max(each.reduced_samples for each in self.givers.values())
        return (everyone - sum(each.held for each in self.givers.values())) / len(self.carriers)

    @functools.cached_property
    def _samples(self) -> dict[int, float]:
        """Each giver's samples, including those that it takes over from departed holders."""
        return {r: (each.samples or 0) + self.inheritance(r, 0) for r, each in self.givers.items()}

    def share(self, rank: int, ranks: int) -> float | None:
        """This rank's part of all samples, or None if the ranks count equally."""
        if not self.is_weighted:
            return None
        samples, total = self._samples, sum(self._samples.values())
        if total and len(samples) == ranks and len(set(samples.values())) == 1:
            return None
        return samples.get(rank, 0) / (total or 1)

    def samples_held(self, rank: int) -> tuple[float, float] | None:
        """Return a holder's samples and the total. Holders split the other givers' evenly."""
        if not self.is_weighted:
            return None
        total, held = sum(self._samples.values()), sum(map(self._samples.__getitem__, self.holders))
        return self._samples[rank] + (total - held) / len(self.holders), total


class Tally:
    """The decisions for the optimizers that all ranks have. One may have freed another already."""

    def __init__(self, by_rank: tuple[tuple[int, Note], ...]) -> None:
        self.notes = notes = dict(by_rank)
        passing = [rank for rank, note in by_rank if note.role < Role.SETTLING]
        self.has_passes = bool(passing)
        self.all_failed = {notes[rank].role for rank in passing} == {Role.FAILED}
        entries: dict[str, dict[int, Entry]] = {}
        for rank, note in by_rank:
            for entry in note.entries:
                entries.setdefault(entry.key, {})[rank] = entry
        self.entries = {
            key: entries[key] for key in sorted(entries) if len(entries[key]) == len(notes)
        }
        facts = {key: [each[rank].facts for rank in passing] for key, each in self.entries.items()}

        self.due = {key for key, each in facts.items() if all(one.is_due for one in each)}
        # A pass counts for every optimizer that it has reached on any rank.
        self.passes = {
            key: 0 if key in self.due else 1 + min(one.passes for one in each)
            for key, each in facts.items()
            if any(one.is_reached and one.period for one in each)
        }
        has_running_pass = any(note.role == Role.OPENING for note in notes.values())
        self.needs_second_notes = bool(self.due) and has_running_pass
        self.stepping = {rank: note.settles[0] for rank, note in by_rank if note.settles}
        self.short = [rank for rank, note in by_rank if note.is_short]

        settled = {key for note in notes.values() for key in note.settles}
        self.asked = self.due & (self.passes.keys() if passing else settled)
        # Optimizers that only earlier passes reached are reduced too, as the program may clip next.
        periods = {each[0].period for key, each in facts.items() if each and key in self.asked}
        self.plans = {
            key: ReductionPlan(notes, self.entries[key])
            for key, each in facts.items()
            if key in self.asked
            or (all(one.period in periods for one in each) and any(one.has_local for one in each))
        }


tally_of = functools.lru_cache(maxsize=16)(Tally)
