"""Follows one rank's training loop, and starts the meetings for one process set's optimizers."""

import threading
import weakref
from typing import Any

from ringreduce.training.passes.account import Account
from ringreduce.training.passes.meeting import Meeting
from ringreduce.training.passes.notes import Note, ReductionPlan, Role
from ringreduce.training.passes.peers import Peers


class Tracker:
    """The front end reports events, and all that must be sent is sent before they return."""

    def __init__(self) -> None:
        self.accounts: weakref.WeakValueDictionary[str, Account] = weakref.WeakValueDictionary()
        self.start_afresh()

    def start_afresh(self) -> None:
        self.has_unapplied_pass = False  # No optimizer has stepped since the last pass.
        self._in_pass: dict[str, Account] = {}  # This keeps all accounts alive during a pass.
        # This is the running pass's meeting, or the last pass's if that did not wait for it.
        self._meeting: Meeting | None = None
        self._full: list[tuple[Account, int, int]] = []  # (account, full bucket, filling thread)

    def catch_up(self, peers: Peers) -> None:
        """Finish the last pass's meeting if it is still open, to learn what that pass reached."""
        meeting, self._meeting = self._meeting, None
        if meeting and meeting.peers == peers:
            meeting.close()
        elif meeting:
            meeting.abandon()

    def _begin(self, peers: Peers, role: Role, settles: tuple[str, ...] = ()) -> dict[str, Account]:
        self.catch_up(peers)
        accounts, is_pass = dict(self.accounts.items()), role == Role.PASSING
        for key, account in accounts.items():
            stepping = settles[0] if key in settles else ""
            account.look(applied=account.book.applied_by(None if is_pass else stepping))
        for account in accounts.values():
            account.rescale(account.book.batch_begun(is_pass))
        for account in accounts.values():
            account.gradients.remember()
        return accounts

    def gradient_ready(self, peers: Peers, account: Account, bit: int) -> float:
        """The framework is about to add a gradient. Returns the factor to multiply that by."""
        self._in_pass = self._in_pass or self._begin(peers, Role.PASSING)
        self._in_pass.setdefault(account.key, account)
        book = account.book
        if self._full:
            self._send_full_buckets(peers)
        if not book.is_reached:
            book.reached()
            early = account.buckets.early_mask if book.is_due else 0
            if book.samples.weight == 1:
                account.watched &= book.reduced | early
        if bit & account.sent:  # Activation checkpointing can reach a parameter twice.
            account.gradients.park(bit)
            account.late |= bit
        elif bit & book.reduced:
            account.rescale(book.made_own(bit, peers.size))
        bucket = account.buckets.early.get(bit, 0) if not bit & account.ready else 0
        account.ready |= bit
        if bucket and account.ready & bucket == bucket and book.is_due:
            self._full.append((account, bucket, threading.get_ident()))
        return book.samples.weight

    def _send_full_buckets(self, peers: Peers) -> None:
        """Hooks run before a gradient is added, so a bucket waits for its thread's next hook."""
        while self._full and self._full[0][2] == threading.get_ident():
            if self._meeting is None:
                note = _note(Role.OPENING, self._in_pass)
                self._meeting = Meeting(peers, self._in_pass, note, wait=False)
            if not self._meeting.is_open():
                return
            account, bucket, _ = self._full.pop(0)
            self._meeting.send_early(account, bucket)

    def pass_interrupted(self) -> None:
        """The pass has raised. Watch all gradients, so that the next one can end that pass."""
        for account in self._in_pass.values():
            account.watched = account.gradients.owned

    def pass_ended(self, peers: Peers, has_failed: bool = False) -> None:
        """A pass that has raised still counts, since the other ranks may be waiting for it."""
        accounts, meeting = self._in_pass, self._meeting
        self._in_pass, self._meeting, self._full = {}, None, []
        self.has_unapplied_pass = True
        try:
            reached = [account for account in accounts.values() if account.book.is_reached]
            for account in accounts.values():
                if has_failed and account not in reached:  # The program has run since.
                    account.look(applied=0)
                elif has_failed and not meeting:
                    account.look_after_failure()
                else:
                    account.look_after_pass()
            note = _note(Role.FAILED if has_failed else Role.PASSING, accounts)
            if meeting:
                meeting.close(note)
            elif any(account.book.syncs for account in reached):
                # If no reduction can be due, the others' notes are not needed until the next event.
                wait = any(entry.facts.is_due for entry in note.entries)
                self._meeting = Meeting(peers, accounts, note, wait)
                if wait:
                    self.catch_up(peers)
        finally:
            for account in accounts.values():
                account.end_pass()

    def settle(
        self, peers: Peers, accounts: list[Account], report: Any = None, is_thorough: bool = False
    ) -> dict[int, Any]:
        """Serve the other ranks' passes until all are here, and reduce what is still unreduced.

        The first of `accounts` is the optimizer that asks. Returns each rank's `report`.
        """
        settles, is_short = tuple(account.key for account in accounts), False
        everyone = self._begin(peers, Role.SETTLING, settles)
        while True:
            entries = tuple(
                each.entry(each.book.applied_by(settles[0]) * (key in settles))
                for key, each in everyone.items()
            )
            note = Note(Role.SETTLING, entries, settles, is_short, is_thorough)
            had_run = [account.key for account in accounts if account.book.ran_reduction]
            meeting = Meeting(peers, everyone, note, wait=True, report=report)
            plans = _close(meeting)
            if not meeting.opening.has_passes:
                for account in accounts:
                    account.book.settled(settles[0])
                return {rank: meeting.reports[rank] for rank in meeting.opening.stepping}
            is_short |= any(key in plans for key in had_run)

    def has_passes_to_give(self, peers: Peers) -> bool:
        """Has this joining rank any unreduced passes? If so, it must `serve` the next meeting."""
        accounts = self._begin(peers, Role.LEAVING).values()
        return True in [account.book.leaving() for account in accounts]

    def serve(self, peers: Peers) -> None:
        accounts = dict(self.accounts.items())
        _close(Meeting(peers, accounts, _note(Role.LEAVING, accounts), wait=True))


def _note(role: Role, accounts: dict[str, Account]) -> Note:
    return Note(role, tuple(account.entry() for account in accounts.values()))


def _close(meeting: Meeting) -> dict[str, ReductionPlan]:
    try:
        return meeting.close()
    finally:
        for account in meeting.accounts.values():
            account.end_pass()
