"""A set of ranks, the engine that runs their operations, and how those operations end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ringreduce._native import LONGEST_NAME, Engine, Refusal, Status, Ticket
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.errors import MismatchError, RankLostError, RingReduceError, StallError
from ringreduce.core.groups.calls import (
    FOR_TWO,
    Call,
    Kind,
    explain_bad_split,
    explain_mismatch,
    explain_mismatch_of_two,
)
from ringreduce.core.groups.stalls import StallWatch
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings
from ringreduce.core.terms import Terms

_REASON_LENGTH = 500
# A long wait is cut into slices, between which Python handles signals.
SLICE_SECONDS = 0.05
_SHORTEST_SLICE_SECONDS = 0.001


class PreparedCall(Protocol):
    def submit(self, name: str | None, terms: Terms) -> Any:
        """Return the result, or a Ticket if the call is asynchronous."""


class GpuPath(Protocol):
    """All that the core knows of what runs matched operations on GPUs. A job has one."""

    def prepare(
        self, group: "Group", kind: Kind, tensors: Any, first: Any, mode: int, argument: Any
    ) -> PreparedCall:
        """Check a call's tensors. `first` is one of them that is on a GPU."""

    def serve(self) -> None:
        """Call this while waiting. A rank that has joined can be needed without using its GPU."""

    def has_ended(self, group: "Group", ticket: Ticket) -> bool:
        """Has this matched operation ended on the GPU? Raise if it is past its deadline."""

    def wait_for_matched(self, group: "Group") -> None: ...

    def route_of(self, group: "Group") -> str | None:
        """Say how the group's GPU tensors travel, or return None if none has yet."""

    def release(self, group: "Group") -> None:
        """Call this after this rank has left the group."""


@dataclass
class Failure:
    """The groups of a job share this. It holds the first reason for which one was abandoned."""

    reason: str | None = None


@dataclass(eq=False, repr=False)
class Group:
    engine: Engine
    rendezvous: Rendezvous
    roster: Roster
    settings: Settings
    link: str  # This says what the ranks' data travels over.
    gpu: GpuPath
    failure: Failure
    set_id: int = 0
    # A newcomer to an elastic job starts up in a group of one. This is the place that it expects.
    expected: Roster | None = None

    def abandon(self, reason: str) -> None:
        """Fail its present and future operations, without waiting for the other ranks."""
        self.failure.reason = self.failure.reason or reason
        self.engine.abandon(reason)

    def refusing(self, kind: Kind, name: str | None = None) -> "_Refusing":
        """Guard the local preparation of a call.

        If it raises, the call is still announced, as refused. Otherwise the other ranks would
        hang, or pair their call with this rank's next one.
        """
        return _Refusing(self.engine, kind, name)

    def finish(self, outcome: Any, meanwhile: Callable[[], bool] | None = None) -> Any:
        """Turn what the engine returned for a blocking call into its result, or raise."""
        if type(outcome) is not Ticket:
            return outcome
        try:
            self.wait(outcome, meanwhile)
        except BaseException:
            self.engine.let_go(outcome)
            raise
        return self.result(outcome)

    def wait(self, ticket: Ticket, meanwhile: Callable[[], bool] | None = None) -> None:
        """`meanwhile` is called often. If it returns True, the deadline starts anew."""
        seconds = SLICE_SECONDS
        while not self.engine.wait(ticket, seconds):
            seconds = min(2 * seconds, SLICE_SECONDS)
            if meanwhile and meanwhile():
                ticket.watch, seconds = None, _SHORTEST_SLICE_SECONDS
            self.keep_deadline(ticket)

    def keep_deadline(self, ticket: Ticket) -> None:
        self.gpu.serve()
        ticket.watch = ticket.watch or StallWatch(self.roster, self.settings, self.rendezvous)
        try:
            ticket.watch.check(self.engine, ticket)
        except (RankLostError, StallError) as error:
            self.abandon(str(error))
            raise

    def result(self, ticket: Ticket) -> Any:
        """Return the result of an operation that has ended, or raise the reason that it failed."""
        if (result := ticket.collect()) is not None:
            return result
        if ticket.status is Status.MISMATCH:
            raise MismatchError(self._mismatch(ticket))
        what = Call.of(ticket.call).describe(self.roster, ticket.name)
        stopped = f"{self.roster.name_self()} cannot complete {what}"
        if ticket.status is Status.RANK_LOST:
            raise RankLostError(
                f"{stopped}: {self.roster.name(ticket.lost_ranks)} has exited or has been shut "
                "down. Every rank must make this call, so take it out of any `if rank() == 0`. If "
                "ranks have different numbers of batches, have each call join() or "
                "optimizer.join() after its last."
            )
        raise RingReduceError(f"{stopped}, because communication has failed: {ticket.failure}")

    def _mismatch(self, ticket: Ticket) -> str:
        calls, kind = [Call.of(call) for call in ticket.calls_by_rank], ticket.call[0]
        if ticket.bad_split:
            sender, receiver, sent, expected = ticket.bad_split
            return explain_bad_split(sender, receiver, sent, expected, self.roster)
        if kind in FOR_TWO:
            ranks = [self.roster.rank, ticket.peer][:: 1 if kind == Kind.SEND else -1]
            return explain_mismatch_of_two(calls, ranks, self.roster)
        message = explain_mismatch(calls, ticket.name, self.roster)
        if any(call.refusal is Refusal.NAME for call in calls):
            # Carrying on could pair each later call with the wrong one, unnoticed.
            message += " The job cannot go on, since that may not have been meant as this call."
            self.abandon(message)
        return message


@dataclass(slots=True)
class _Refusing:
    """A generator would be shorter, but takes a microsecond more in every call."""

    engine: Engine
    kind: Kind
    name: str | None

    def __enter__(self) -> None:
        try:
            if self.name is not None:
                _check_name(self.name)
        except Exception as error:
            self._refuse(None, Refusal.NAME, error)
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._refuse(self.name, Refusal.ARGUMENTS, error)

    def _refuse(self, name: str | None, refusal: Refusal, error: Exception) -> None:
        reason = f"{type(error).__name__}: {error}"[:_REASON_LENGTH]
        reason = reason.encode(errors="backslashreplace").decode()
        self.engine.refuse(self.kind, name, refusal, reason)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    if len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"name is longer than the limit of {LONGEST_NAME} bytes. Shorten it.")
