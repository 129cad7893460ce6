"""A set of ranks and the engine that runs their operations."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ringreduce._native import Engine, Kind, Status, Ticket
from ringreduce.core import stalls
from ringreduce.core.calls import Call, explain_mismatch
from ringreduce.core.errors import MismatchError, RankLostError, RingReduceError, StallError
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings

_REASON_LENGTH = 500


class Group:
    def __init__(self, engine: Engine, roster: Roster, settings: Settings, link: str) -> None:
        self.engine = engine
        self.roster = roster
        self.settings = settings
        self.link = link

    def finish(self, outcome: Any, name: str | None) -> Any:
        """Turn what an engine call returned into its result, or raise."""
        return self._redeem(outcome, name) if type(outcome) is Ticket else outcome

    @contextmanager
    def refusing(self, kind: Kind, name: str | None = None) -> Iterator[None]:
        """Guard the local preparation of a call.

        If it raises, the call is still announced, as refused. Otherwise the other ranks would
        hang, or pair their call with this rank's next one.
        """
        _check_name(name)
        try:
            yield
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:_REASON_LENGTH]
            self.engine.refuse(kind, name, reason.encode(errors="backslashreplace").decode())
            raise

    def _redeem(self, ticket: Ticket, name: str | None) -> Any:
        what = Call(*ticket.call).describe() + ("" if name is None else f" named {name!r}")
        try:
            stalls.wait(self.engine, ticket, what, self.roster, self.settings)
        except StallError as error:
            self.engine.abandon(str(error))
            raise
        if ticket.status is Status.DONE:
            return ticket.result()
        if ticket.status is Status.MISMATCH:
            calls = [Call(*call) for call in ticket.calls_by_rank]
            raise MismatchError(explain_mismatch(calls, name, self.roster))
        stopped = f"{self.roster.name_self()} cannot complete {what}"
        if ticket.status is Status.RANK_LOST:
            raise RankLostError(
                f"{stopped}: {self.roster.name(ticket.lost_ranks)} exited or shut down. "
                "Every rank must make the same number of collective calls and optimizer steps."
            )
        raise RingReduceError(f"{stopped}, because communication has failed: {ticket.failure}")


def _check_name(name: object) -> None:
    # With no usable name there is nothing to announce a refusal under.
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    if name is not None:
        name.encode()
