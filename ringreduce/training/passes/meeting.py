"""A *meeting* is how the ranks of a process set agree on what to reduce, and then reduce it.

One meeting serves all optimizers, since a backward pass may reach different ones on different
ranks. It opens when each rank has sent a *note* about its gradients (see notes.py). Full buckets
can then be sent. If any rank wrote its note during its pass, all send a second one afterwards. Then
the remaining gradients are sent.
"""

from typing import Any

from ringreduce.core.errors import MismatchError
from ringreduce.training.passes.account import Account
from ringreduce.training.passes.notes import Note, ReductionPlan, Role, Tally, tally_of
from ringreduce.training.passes.peers import RULE, Peers
from ringreduce.training.passes.reduction import GradientReduction

_DROPPED = (
    "a backward pass raised after some of its gradients had been sent, so all gradients of this "
    "step so far were dropped. Run the step's passes again, or go on without them."
)


class Meeting:
    def __init__(
        self, peers: Peers, accounts: dict[str, Account], note: Note, wait: bool, report: Any = None
    ) -> None:
        self.peers, self.accounts, self._note = peers, accounts, note
        self.reports: dict[int, Any] = {}  # by rank, once it is open
        self._standings: dict[int, dict[str, tuple[int, str] | None]] = {}
        # A rank that has joined has missed steps, unless it still has passes to give.
        standings = {
            key: each.standing() if note.role != Role.LEAVING or each.book.has_local else None
            for key, each in accounts.items()
        }
        self._told: Any = peers.tell(note, (standings, report), wait)
        self._opening: Tally | None = None
        self._reductions: dict[str, GradientReduction] = {}

    def is_open(self) -> bool:
        """Have the first notes of all ranks arrived?"""
        return bool(self._opening) or self.peers.has_heard(self._told)

    @property
    def opening(self) -> Tally:
        if self._opening is None:
            heard = self.peers.hear(self._told)
            self._standings = {rank: standings for rank, _, (standings, _) in heard}
            self.reports = {rank: report for rank, _, (_, report) in heard}
            self._opening = tally_of(tuple(message[:2] for message in heard))
        return self._opening

    def send_early(self, account: Account, bucket: int) -> None:
        tally, key = self.opening, account.key
        if key not in self._reductions and key in tally.due and not self._disagreement(key):
            plan = ReductionPlan(tally.notes, tally.entries[key])
            self._reductions[key] = GradientReduction(account, self.peers, plan)
        if key in self._reductions:
            self._reductions[key].send_early(bucket)

    def close(self, last_note: Note | None = None) -> dict[str, ReductionPlan]:
        """Reduce the rest and return the plans. `last_note` replaces a note sent during a pass."""
        tally, note = self.opening, last_note or self._note
        if tally.needs_second_notes:
            tally = tally_of(tuple(self.peers.gather(note, "gradients of the whole pass").items()))
        if not tally.has_passes:
            self._check_same_optimizer(tally)

        plans, errors = {}, []
        # If the pass has raised everywhere before anything was sent, each rank keeps what it has.
        for key, plan in () if self.opening.all_failed else tally.plans.items():
            if not (error := self._disagreement(key)):
                plans[key] = plan
            elif key in tally.asked:
                errors.append(error)
        self._reduce(plans, next(iter(tally.stepping.values()), ""))
        for key in plans if tally.all_failed else ():
            self.accounts[key].notice_once(self.peers, min(tally.notes), _DROPPED)
        for key, passes in tally.passes.items():
            was_reduced = key in plans and self.peers.rank in plans[key].holders
            self.accounts[key].book.pass_counted(passes, was_reduced)
        errors += (self._missing_samples(plan) for plan in plans.values() if plan.unweighted)
        if errors:
            raise errors[0]
        for key, plan in plans.items() if tally.has_passes and note.role != Role.LEAVING else ():
            self.accounts[key].pass_reduced(self.peers, plan.wants_check)
        return plans

    def abandon(self) -> None:
        """The job has restarted, so count the pass without hearing from the other ranks."""
        for entry in self._note.entries:
            if entry.facts.is_reached and entry.facts.period:
                self.accounts[entry.key].book.pass_counted(entry.facts.passes + 1, False)

    def _reduce(self, plans: dict[str, ReductionPlan], stepping: str) -> None:
        busy = [key for key, plan in plans.items() if not plan.is_idle]
        for key in busy:
            account, plan = self.accounts[key], plans[key]
            if key not in self._reductions:
                self._reductions[key] = GradientReduction(account, self.peers, plan)
            applied = account.book.applied_by(stepping) if plan.is_settling else 0
            self._reductions[key].send_rest(plan, applied, is_last=key == busy[-1])
        for key in busy:
            self._reductions[key].finish(plans[key])
        for account in self.accounts.values() if busy else ():
            account.gradients.end_meeting()

    def _disagreement(self, key: str) -> MismatchError | None:
        found = {
            rank: standings.get(key)
            for rank, standings in self._standings.items()
            if key not in standings or standings[key]  # A rank that has joined may send None.
        }
        if len(set(found.values())) == 1:
            return None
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

    def _check_same_optimizer(self, tally: Tally) -> None:
        first, *others = dict.fromkeys(tally.stepping.values())
        if (others or first not in tally.plans) and (error := self._disagreement(first)):
            raise error
        if others:
            odd = self.peers.name(rank for rank, key in tally.stepping.items() if key != first)
            raise MismatchError(
                f"Mismatched optimizers: {odd} is stepping another one. Every rank must step its "
                "optimizers in the same order."
            )
        # A pass was averaged with another rank's next one, perhaps of another loss.
        if tally.short:
            raise MismatchError(
                f"{self.peers.name(tally.short)} ran fewer backward passes than others: {RULE}"
            )

    def _missing_samples(self, plan: ReductionPlan) -> MismatchError:
        return MismatchError(
            f"{self.peers.name(plan.unweighted)} did not call set_samples for a backward pass, and "
            "other passes of this step had it. Call it for every batch on every rank, or for none."
        )
