"""Decides which gradients make an update.

Every rank feeds its own copy the same requests in the same order, so all decide alike.
"""

import enum
from collections import Counter
from typing import NamedTuple

from ringreduce.core.roster import Roster
from ringreduce.training.relaxed.rule import Rule


class Offer(NamedTuple):
    """A gradient that a rank has ready."""

    updates: int  # The rank had applied this many updates when it computed the gradient.
    origin: int  # This is the rank's global step minus `updates`.
    weighted: bool


class Then(enum.Enum):
    """What a rank waits for once its offer has been used or dropped."""

    NOTHING = enum.auto()
    FLUSH = enum.auto()  # It waits until every rank has flushed or joined.
    JOIN = enum.auto()  # It waits until every rank has joined.


class StepRequest(NamedTuple):
    offer: Offer | None
    then: Then


class Quorum:
    def __init__(self, rule: Rule, roster: Roster) -> None:
        self.rule = rule
        self.updates = self.dropped = 0
        self.ready: set[int] = set()
        self.away: dict[int, Then] = {}  # by rank
        self.drops_in_a_row: Counter[int] = Counter()  # by rank
        self.used: set[int] = set()  # These ranks have had a gradient accepted.
        self._roster = roster
        # the first (rank, offer) since a flush or join
        self._first: tuple[int, Offer] | None = None

    @property
    def global_step(self) -> int:
        return self.updates + (self._first[1].origin if self._first else 0)

    def computing(self) -> list[int]:
        """Return the ranks that have yet to make their next request."""
        return sorted(set(range(self._roster.size)) - self.ready - self.away.keys())

    def objection(self, rank: int, offer: Offer | None) -> str | None:
        """Say why the offer conflicts with earlier ones, if it does. Then do not `take` it."""
        if offer is None or self._first is None:
            return None
        first_rank, first = self._first
        this, that = self._roster.name([rank]), self._roster.name([first_rank])
        if offer.origin != first.origin:
            return (
                f"Mismatched optimizers: {this} went on from a global step that is "
                f"{abs(offer.origin - first.origin)} away from that of {that}. After loading a "
                "checkpoint on one rank, call broadcast_optimizer_state."
            )
        if offer.weighted != first.weighted:
            giver, other = (this, that) if offer.weighted else (that, this)
            return (
                f"{giver} gave its number of samples in one step, and {other} did not in another. "
                "Give it in every step on every rank, or in none."
            )
        return None

    def take(self, rank: int, request: StepRequest) -> None:
        if offer := request.offer:
            self._first = self._first or (rank, offer)
            # An accepted gradient cannot go stale, since the next update takes all of them.
            if self.updates - offer.updates <= self.rule.max_staleness:
                self.ready.add(rank)
                self.used.add(rank)
                del self.drops_in_a_row[rank]
            else:
                self.dropped += 1
                self.drops_in_a_row[rank] += 1
        if request.then is not Then.NOTHING:
            self.away[rank] = request.then

    def take_due(self) -> set[int]:
        """Return the ranks to combine now. The caller adds to `updates` if that gives one."""
        if len(self.ready) < self.rule.replicas_to_aggregate and self.computing():
            return set()
        due, self.ready = self.ready, set()
        return due

    def take_rested(self) -> set[int]:
        """Return the ranks whose flush or join ends now."""
        if self.ready or self.computing():
            return set()
        rested = {rank for rank, then in self.away.items() if then is Then.FLUSH} or set(self.away)
        self.away = {rank: then for rank, then in self.away.items() if rank not in rested}
        self._first = None  # The ranks may load a state with another global step now.
        return rested
