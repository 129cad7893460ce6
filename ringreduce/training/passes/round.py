"""How the ranks of a process set agree on what to reduce, and do it.

A round serves all optimizers, since a backward pass may reach different ones on different ranks.
It opens with a note from each rank. From then on, full buckets may leave. If a rank wrote its note
before its pass had ended, all send a second one. Then the rest of the gradients leave.
"""

from typing import Any

from ringreduce.core.errors import MismatchError
from ringreduce.training.passes.account import Account
from ringreduce.training.passes.notes import Note, Notes, Plan, Role, Tally
from ringreduce.training.passes.peers import RULE, Peers
from ringreduce.training.passes.reduction import Reduction


class Round:
    def __init__(self, peers: Peers, accounts: dict[str, Account], note: Note, wait: bool) -> None:
        self.peers, self.accounts, self._note = peers, accounts, note
        self._told: Any = peers.tell(note, wait)
        self._tally: Tally | None = None
        self._reductions: dict[str, Reduction] = {}

    def is_open(self) -> bool:
        """Have all ranks begun it?"""
        return bool(self._tally) or self.peers.has_heard(self._told)

    @property
    def opening(self) -> Tally:
        self._tally = self._tally or Tally(self.peers.hear(self._told))
        return self._tally

    def send_early(self, account: Account, bucket: int) -> None:
        tally, key = self.opening, account.key
        if key not in self._reductions and tally.is_agreed(key) and tally.is_due(key):
            self._reductions[key] = Reduction(account, self.peers, Plan(tally.notes, key))
        if key in self._reductions:
            self._reductions[key].send_early(bucket)

    def close(self, last_note: Note | None = None) -> list[Account]:
        """`last_note` replaces one from amid a pass. Returns the optimizers that were reduced."""
        tally, note = self.opening, last_note or self._note
        is_early = any(each.role == Role.OPENING for each in tally.notes.values())
        if is_early and any(map(tally.is_due, tally.keys)):
            tally = Tally(self.peers.gather(note, "gradients of the whole pass"))
        if not tally.passing:
            self._check_same_optimizer(tally.notes)

        keys = tally.keys_to_reduce()
        errors = dict(zip(keys, map(self._disagreement, keys), strict=True))
        plans = {key: Plan(tally.notes, key) for key in keys if not errors[key]}
        self._reduce(plans, tally.notes)
        for key in filter(tally.is_reached, tally.keys):
            book = self.accounts[key].book
            book.passes = tally.passes_after(key)
            book.ran_reduction |= key in plans and self.peers.rank in plans[key].holders
            book.samples.use(elsewhere=True)
        for error in [*errors.values(), *map(self._missing_samples, plans.values())]:
            if error:
                raise error
        for key, plan in plans.items() if tally.passing else ():
            self._count_pass(self.accounts[key], plan, note.role)
        return [self.accounts[key] for key in plans]

    def _reduce(self, plans: dict[str, Plan], notes: Notes) -> None:
        is_thorough = any(note.is_thorough for note in notes.values())
        stepping = next((note.settles[0] for note in notes.values() if note.settles), "")
        for place, (key, plan) in enumerate(plans.items(), 1):
            account = self.accounts[key]
            if key not in self._reductions:
                self._reductions[key] = Reduction(account, self.peers, plan)
            applied = account.book.applied_by(stepping) * plan.is_settling
            thorough = is_thorough and plan.is_settling
            self._reductions[key].send_rest(plan, thorough, applied, is_last=place == len(plans))
        for key, plan in plans.items():
            self._reductions[key].finish(plan)
        for account in self.accounts.values() if plans else ():
            account.gradients.end_round()

    def _count_pass(self, account: Account, plan: Plan, role: Role) -> None:
        account.pass_schedule.events += 1
        # A rank that has joined is left out of comparisons, and does not move its schedule on.
        staying = (r for r in plan.entries if self.opening.notes[r].role != Role.LEAVING)
        if role != Role.LEAVING and any(plan.entries[rank].wants_check for rank in staying):
            account.pass_schedule.checked()
            account.check_after_pass(self.peers)

    def _disagreement(self, key: str) -> MismatchError | None:
        if self.opening.is_agreed(key):
            return None
        found = self.opening.terms(key)
        lines = [
            f"  {self.peers.name(rank for rank in found if found[rank] == each)}: "
            + (f"at global step {each[0]} with {each[1]}" if each else "no such optimizer")
            for each in list(dict.fromkeys(found.values()))[:8]
        ]
        advice = (
            "Every rank must make the same optimizers, over parameters of the same names, order, "
            "shapes and layout. After loading a checkpoint on one rank, call "
            "broadcast_optimizer_state."
        )
        return MismatchError("\n".join(["Mismatched optimizers:", *lines, advice]))

    def _check_same_optimizer(self, notes: Notes) -> None:
        stepping = {rank: note.settles[0] for rank, note in notes.items() if note.settles}
        first = next(iter(stepping.values()))
        if error := self._disagreement(first):
            raise error
        if odd := [rank for rank, key in stepping.items() if key != first]:
            raise MismatchError(
                f"Mismatched optimizers: {self.peers.name(odd)} is stepping another one. Every "
                "rank must step its optimizers in the same order."
            )
        if short := [rank for rank, note in notes.items() if note.is_short]:
            # Some pass was paired with another rank's next, perhaps of a different loss.
            raise MismatchError(
                f"{self.peers.name(short)} ran fewer backward passes than others: {RULE}"
            )

    def _missing_samples(self, plan: Plan) -> MismatchError | None:
        ranks = [rank for rank, facts in plan.facts.items() if facts.unweighted]
        if not ranks or not plan.is_weighted:
            return None
        return MismatchError(
            f"{self.peers.name(ranks)} did not call set_samples for a backward pass, and other "
            "passes of this step had it. Call it for every batch on every rank, or for none."
        )
