"""A set of ranks, the engine that runs their operations, and how those operations end."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ringreduce._native import BAD_NAME, LONGEST_NAME, Engine, Status, Ticket
from ringreduce.core.calls import Call, Kind, explain_mismatch
from ringreduce.core.errors import MismatchError, RankLostError, RingReduceError, StallError
from ringreduce.core.gateway import GpuGateway
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings
from ringreduce.core.stalls import Watch

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_REASON_LENGTH = 500
# Python handles signals between slices.
SLICE_SECONDS = 0.05
_SHORTEST_SLICE_SECONDS = 0.001


class Group:
    def __init__(
        self,
        engine: Engine,
        comm: "Intracomm | None",
        roster: Roster,
        settings: Settings,
        link: str,
        gpu: GpuGateway,
        set_id: int = 0,
    ) -> None:
        self.engine = engine
        self.comm = comm
        self.roster = roster
        self.settings = settings
        self.link = link
        self.gpu = gpu
        self.set_id = set_id

    @contextmanager
    def refusing(self, kind: Kind, name: str | None = None) -> Iterator[None]:
        """Guard the local preparation of a call.

        If it raises, the call is still announced, as refused. Otherwise the other ranks would
        hang, or pair their call with this rank's next one.
        """
        usable_name, prefix = None, BAD_NAME
        try:
            usable_name, prefix = _checked_name(name), ""
            yield
        except Exception as error:
            reason = f"{prefix}{type(error).__name__}: {error}"[:_REASON_LENGTH]
            self.engine.refuse(kind, usable_name, reason.encode(errors="backslashreplace").decode())
            raise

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
        ticket.watch = ticket.watch or Watch(self.roster, self.settings)
        try:
            ticket.watch.check(self.engine, ticket)
        except (RankLostError, StallError) as error:
            self.engine.abandon(str(error))
            raise

    def result(self, ticket: Ticket) -> Any:
        """Of an operation that has ended."""
        if (result := ticket.collect()) is not None:
            return result
        if ticket.status is Status.MISMATCH:
            calls = [Call(*call) for call in ticket.calls_by_rank]
            message = explain_mismatch(calls, ticket.name, self.roster)
            if any(call.refused and call.detail.startswith(BAD_NAME) for call in calls):
                # Carrying on could pair each later call with the wrong one, unnoticed.
                message += " The job cannot go on, since that may not have been meant as this call."
                self.engine.abandon(message)
            raise MismatchError(message)
        what = Call(*ticket.call).describe(self.roster, ticket.name)
        stopped = f"{self.roster.name_self()} cannot complete {what}"
        if ticket.status is Status.RANK_LOST:
            raise RankLostError(
                f"{stopped}: {self.roster.name(ticket.lost_ranks)} has exited or has been shut "
                "down. Every rank must make this call, so take it out of any `if rank() == 0`. If "
                "ranks have different numbers of batches, have each call join() or "
                "optimizer.join() after its last."
            )
        raise RingReduceError(f"{stopped}, because communication has failed: {ticket.failure}")


def _checked_name(name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    if name is not None and len(name.encode()) > LONGEST_NAME:
        raise ValueError(f"name is longer than the limit of {LONGEST_NAME} bytes. Shorten it.")
    return name
