"""Watches a late operation: says who is holding it up, and keeps the deadline."""

import time

from ringreduce._native import Engine, Holdup, Ticket
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.errors import RankLostError, StallError
from ringreduce.core.groups.calls import FOR_TWO, Call, Kind
from ringreduce.core.notices import logger
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings

_CHECK_SECONDS = 0.04
_PROBE_SECONDS = 0.25
# An idle rank answers every 0.1 s.
_SILENCE_SECONDS = 0.4
# Waiting ranks take turns to warn, so that the first can tell the others not to.
_TURN_SECONDS = 0.5
_TURNS = 4
# A rank's last message can arrive after the news that it has left, which takes another link.
_LAST_MESSAGE_SECONDS = 2


class StallWatch:
    """Times one operation. The clock starts anew whenever the operation makes progress."""

    def __init__(self, roster: Roster, settings: Settings, rendezvous: Rendezvous) -> None:
        self._roster = roster
        self._rendezvous = rendezvous
        self._settings = settings
        self._checked_at = self._probed_at = self._progressed_at = time.monotonic()
        self._progress = 0
        self._reports_before: int | None = None
        self._warned = False

    def check(self, engine: Engine, ticket: Ticket) -> None:
        """Call this often while the operation is pending. It raises if waiting is no use."""
        now = time.monotonic()
        if now - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = now
        self._rendezvous.check()
        if (progress := engine.progress(ticket)) != self._progress:
            self._progress, self._progressed_at = progress, now
            self._reports_before, self._warned = None, False
        if self._reports_before is None:
            self._reports_before = engine.holdup(ticket).stall_reports

        waited = now - self._progressed_at
        if 0 < self._settings.timeout <= waited:
            raise StallError(
                f"{self._roster.name_self()} gave up after {self._settings.timeout:g} s in "
                f"{self._explain(ticket, engine.holdup(ticket))} {self._settings.DEADLINE} sets "
                "this deadline."
            )
        if not self._warned and 0 < self._settings.stall_warning <= waited:
            self._warn_in_turn(engine, ticket, waited)
        if now - max(self._probed_at, self._progressed_at) >= _PROBE_SECONDS:
            if ticket.call[0] not in FOR_TWO:
                self._check_for_losses(ticket)
            elif waited >= _LAST_MESSAGE_SECONDS:
                self._check_for_lost_partner(ticket, engine.holdup(ticket))
            engine.probe(False)
            self._probed_at = now

    def _check_for_losses(self, ticket: Ticket) -> None:
        """These ranks cannot say in a round that they are gone, and a launcher may not notice."""
        if lost := self._roster.dead_ranks():
            why = "has died. Look for its last output, or for the out-of-memory killer in `dmesg`."
        elif lost := self._rendezvous.hung_up():
            why = "has left the job, which had failed there. Look for the error that it got."
        elif lost := self._rendezvous.disconnected():
            why = "has died or has closed its connection. Look for its last output."
        else:
            return
        raise RankLostError(
            f"{self._roster.name_self()} cannot complete {self._what(ticket)}: "
            f"{self._roster.name(lost)} {why}"
        )

    def _check_for_lost_partner(self, ticket: Ticket, holdup: Holdup) -> None:
        """Ranks that have no part in a send may be gone."""
        partners, rendezvous = holdup.missing_ranks or [ticket.peer], self._rendezvous
        gone = {*holdup.ranks_that_left, *self._roster.dead_ranks()}
        if gone.union(rendezvous.hung_up(), rendezvous.disconnected()).issuperset(partners):
            raise RankLostError(
                f"{self._roster.name_self()} cannot complete {self._what(ticket)}: "
                f"{self._roster.name(partners)} has exited, has been shut down or has died."
            )

    def _warn_in_turn(self, engine: Engine, ticket: Ticket, waited: float) -> None:
        holdup, rank = engine.holdup(ticket), self._roster.rank
        turn = min(_TURNS, rank - sum(missing < rank for missing in holdup.missing_ranks))
        if waited < self._settings.stall_warning + turn * _TURN_SECONDS:
            return
        self._warned = True
        if holdup.stall_reports == self._reports_before:
            engine.probe(True)
            who = self._roster.name_self()
            logger.warning("%s has waited %.0f s in %s", who, waited, self._explain(ticket, holdup))

    def _explain(self, ticket: Ticket, holdup: Holdup) -> str:
        is_silent = holdup.silent_rank >= 0 and holdup.silent_seconds >= _SILENCE_SECONDS
        if ticket.call[0] in FOR_TWO:
            is_silent &= holdup.silent_rank in (*holdup.missing_ranks, ticket.peer)
        why = _silence(holdup, self._roster) if is_silent else self._why(ticket, holdup)
        return f"{self._what(ticket)}: {why}"

    def _what(self, ticket: Ticket) -> str:
        return Call.of(ticket.call).describe(self._roster, ticket.name)

    def _why(self, ticket: Ticket, holdup: Holdup) -> str:
        """Explain a stall in which every rank still answers."""
        if ticket.gpu_number:
            return _cause_on_gpu(holdup, self._roster)
        if ticket.call[0] in FOR_TWO and holdup.missing_ranks:
            return (
                f"{self._roster.name(holdup.missing_ranks)} did not make the matching call"
                f"{_doing_instead(holdup, self._roster)}. Check the ranks and tags, and that the "
                "two do not both send first."
            )
        return _cause(holdup, self._roster, ticket.call[0] == Kind.JOIN)


def _cause_on_gpu(holdup: Holdup, roster: Roster) -> str:
    if not holdup.lagging_ranks:
        return (
            "every rank's GPU has started it, but it does not end. Check the links between the "
            "GPUs, and run with NCCL_DEBUG=INFO."
        )
    if len(holdup.lagging_ranks) == roster.size:
        return (
            "all ranks made the call, but no GPU has started it. NCCL may be unable to connect "
            "(run with NCCL_DEBUG=INFO), or earlier work on the GPUs has not ended."
        )
    return (
        f"{roster.name(holdup.lagging_ranks)} made the call, but the GPU there has not started it. "
        "Look for a long kernel there, or for a stalled collective on another process set."
    )


def _cause(holdup: Holdup, roster: Roster, joining: bool) -> str:
    if holdup.missing_ranks:
        missing = f"{roster.name(holdup.missing_ranks)} did not make this call"
        if joining and not holdup.open_calls:
            return f"{missing}, nor any other. Look for slow work there, or for a missing join()."
        if not holdup.open_calls:
            return (
                f"{missing}. Look for slow work there, or for a collective that only some ranks "
                "reach. If ranks have different numbers of batches, call join()."
            )
        instead = _doing_instead(holdup, roster)
        return f"{missing}{instead}. Every rank must make the same calls, with the same names."
    if holdup.silent_rank >= 0:
        return _silence(holdup, roster)
    return "all ranks made the call, but no data moves. Check the network between the hosts."


def _doing_instead(holdup: Holdup, roster: Roster) -> str:
    return "".join(
        f"; {roster.name([rank])} is in {Call.of(call).describe(roster, name)}"
        for rank, name, call in holdup.open_calls
    )


def _silence(holdup: Holdup, roster: Roster) -> str:
    relay = ", or a rank that it is waiting for," if holdup.silent_rank_relays else ""
    return (
        f"{roster.name([holdup.silent_rank])}{relay} does not answer. Check whether that "
        "process is stopped or swapping, and whether its host can be reached."
    )
