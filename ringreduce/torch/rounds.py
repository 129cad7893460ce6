"""How ranks agree on what to reduce.

A *round* serves all optimizers of one process set, since a backward pass may reach different ones
on different ranks. It opens with each rank's notes. From then on, full buckets may go out. It
closes with what each rank has gradients for, and then the rest goes out. If no rank began before it
knew that, one exchange does both.

A rank takes part either from a backward pass, or because it is *settling* an optimizer before a
step. That lasts until all ranks are settling and none has anything left.
"""

import weakref
from typing import Any, NamedTuple, cast

import ringreduce as rr
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.objects import gather_from_active, gather_objects
from ringreduce.core.submit import ASYNC, JOINABLE
from ringreduce.torch.averaging import Reduction, equalize
from ringreduce.torch.ledger import Ledger, Offer
from ringreduce.torch.notes import Note, disagreement, note_of

# It is the opening's detail, which stall messages show.
RULE = "ranks must run the same number of backward passes outside optimizer.no_sync()"

ledgers: "weakref.WeakValueDictionary[str, Ledger]" = weakref.WeakValueDictionary()  # by key


class Settling(NamedTuple):
    key: str
    has_gradients: bool
    behind: bool
    too_few_passes: bool  # it is behind, though it ran some
    replaced: int
    report: Any


class Round:
    def __init__(
        self, group: Group, offers: dict[str, Offer] | None, settling: Settling | None = None
    ) -> None:
        """With no `offers` yet, it does not wait for the other ranks."""
        self._group, self._offers = group, offers
        self._ledgers = {key: each for key, each in ledgers.items() if each.group is group}
        notes = {key: note_of(each) for key, each in self._ledgers.items()}
        own = group.roster.rank, settling, notes, offers
        mode = JOINABLE | ASYNC * (offers is None)
        self._opening: Any = gather_objects(group, own, RULE, "gradients", mode)
        self._reductions: dict[str, Reduction | None] = {}

    def is_open(self) -> bool:
        """Have all ranks begun it?"""
        return isinstance(self._opening, list) or rr.poll(self._opening)

    def _openings(self) -> list[tuple[int, Settling | None, dict[str, Note], Any]]:
        if not isinstance(self._opening, list):
            self._opening = rr.synchronize(self._opening)
        return cast(list[Any], self._opening)

    def settlings(self) -> dict[int, Settling | None]:
        return {rank: settling for rank, settling, *_ in self._openings()}

    def notes(self, key: str) -> dict[int, Note | None]:
        return {rank: notes.get(key) for rank, _, notes, _ in self._openings()}

    def _reduction(self, key: str) -> Reduction | None:
        """None if the ranks do not agree on that optimizer."""
        if key not in self._reductions:
            notes, self._reductions[key] = self.notes(key), None
            if key in self._ledgers and not disagreement(self._group, notes):
                agreed = cast(dict[int, Note], notes)
                self._reductions[key] = Reduction(self._ledgers[key], self._group, agreed)
        return self._reductions[key]

    def send_bucket(self, ledger: Ledger, mask: int) -> None:
        if reduction := self._reduction(ledger.key):
            reduction.send_early(ledger.buckets[mask])

    def close(self, late_offers: dict[str, Offer] | None = None) -> None:
        """Reduce every optimizer that any rank has an offer for."""
        settlings, rank = self.settlings(), self._group.roster.rank
        gathered = {rank: offers for rank, *_, offers in self._openings()}
        if None in gathered.values():
            own = late_offers or self._offers or {}
            gathered = gather_from_active(self._group, own, RULE, "gradients used")
        keys = sorted({key for offers in gathered.values() for key in offers})
        errors, started = [], []
        for key in keys:
            offers = {rank: each[key] for rank, each in gathered.items() if key in each}
            if (reduction := self._reduction(key)) is None:
                errors.append(disagreement(self._group, self.notes(key)))
                continue
            reduction.send_rest(list(offers.values()), is_only=len(keys) == 1)
            started.append(reduction)
            self._ledgers[key].behind |= bool(settlings[rank]) and not all(settlings.values())
            if ranks := reduction.unweighted_ranks(offers):
                who = self._group.roster.name(ranks)
                message = (
                    f"{who} did not call set_samples, and other ranks did. Call it on all or none."
                )
                errors.append(MismatchError(message))
        for reduction in started:
            reduction.receive()
        for key in keys:
            if key in self._ledgers:
                self._ledgers[key].put_back()
        if errors:
            raise errors[0] or MismatchError("an optimizer was made during a backward pass")


def settle(ledger: Ledger, group: Group, report: Any = None) -> dict[int, Any]:
    """Reduce whatever is still unreduced. Returns the reports of the ranks that have not joined."""
    too_few_passes = False
    while True:
        offer = ledger.offer(settling=True)
        own = Settling(
            ledger.key, bool(offer), ledger.behind, too_few_passes, ledger.replaced, report
        )
        round = Round(group, {ledger.key: offer} if offer else {}, own)
        everyone = round.settlings()
        settlings = {rank: each for rank, each in everyone.items() if each}
        if len(settlings) == len(everyone):
            _check_same_optimizer(group, round, settlings)
            if not any(each.has_gradients for each in settlings.values()):
                break
        elif ledger.ran_a_reduction and not ledger.behind:
            too_few_passes = not ledger.is_cleared()
        round.close()

    _equalize_changed(ledger, group, settlings)
    if short := [rank for rank, each in settlings.items() if each.too_few_passes]:
        # Some pass was paired with another rank's next, perhaps of a different loss.
        raise MismatchError(
            f"{group.roster.name(short)} ran fewer backward passes than others: {RULE}"
        )
    return {rank: each.report for rank, each in settlings.items()}


def _check_same_optimizer(group: Group, round: Round, settlings: dict[int, Settling]) -> None:
    first, *others = dict.fromkeys(each.key for each in settlings.values())
    if error := disagreement(group, round.notes(first)):
        raise error
    if others:
        odd = group.roster.name(rank for rank, each in settlings.items() if each.key != first)
        raise MismatchError(
            f"Mismatched optimizers: {odd} is stepping another one. Every rank must step its "
            "optimizers in the same order."
        )


def _equalize_changed(ledger: Ledger, group: Group, settlings: dict[int, Settling]) -> None:
    """The program may have changed reduced gradients unequally: a rank that got them only now has
    not clipped them, and a new tensor in their place may hold anything."""
    in_time = [rank for rank, each in settlings.items() if not each.behind] or list(settlings)
    mask = -1 if len(in_time) < len(settlings) else 0
    for each in settlings.values():
        mask |= each.replaced
    ledger.behind, ledger.replaced = False, 0
    if not mask:
        return
    counts = group.roster.rank in in_time
    grads = {slot.bit: slot.param.grad for slot in ledger.slots.select(mask) if counts}
    dense = sum(bit for bit, grad in grads.items() if grad is not None and not grad.is_sparse)
    sparse = {bit: g.sparse_dim() for bit, g in grads.items() if g is not None and g.is_sparse}
    offers = gather_objects(group, Offer(dense, sparse), RULE, "gradients changed", JOINABLE)
    for slot in ledger.slots.select(0 if counts else mask):
        slot.param.grad = None
    equalize(ledger, group, offers, counts / len(in_time))
