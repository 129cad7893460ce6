"""Waits for a late operation: says who is holding it up, and keeps the deadline."""

import time

from ringreduce._native import Engine, Holdup, Ticket
from ringreduce.core.errors import StallError
from ringreduce.core.notices import logger
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings

# Python handles signals between slices.
_SLICE_SECONDS = 0.05
_PROBE_SECONDS = 0.25
# An idle rank answers every 0.1 s.
_SILENCE_SECONDS = 0.4


def wait(engine: Engine, ticket: Ticket, what: str, roster: Roster, settings: Settings) -> None:
    """Return when the operation has ended, in success or not. Only time without progress counts."""
    progressed_at = probed_at = time.monotonic()
    transfer_steps = None
    warned = False
    while not engine.wait(ticket, _SLICE_SECONDS):
        now = time.monotonic()
        holdup = engine.holdup(ticket)
        if holdup.matched and holdup.transfer_steps != transfer_steps:
            transfer_steps, progressed_at = holdup.transfer_steps, now
        waited = now - progressed_at
        if 0 < settings.timeout <= waited:
            raise StallError(
                f"{roster.name_self()} gave up on {what} after {settings.timeout:g} s: "
                f"{_explain(holdup, roster)} RINGREDUCE_TIMEOUT sets this deadline."
            )
        if not warned and 0 < settings.stall_warning <= waited:
            warned = True
            if _should_speak(holdup, roster):
                logger.warning(
                    "%s has waited %g s in %s: %s",
                    roster.name_self(),
                    settings.stall_warning,
                    what,
                    _explain(holdup, roster),
                )
        if now - max(probed_at, progressed_at) >= _PROBE_SECONDS:
            engine.probe()
            probed_at = now


def _is_silent(holdup: Holdup) -> bool:
    return holdup.silent_rank >= 0 and holdup.silent_seconds >= _SILENCE_SECONDS


def _should_speak(holdup: Holdup, roster: Roster) -> bool:
    """Where all waiting ranks know the same, only the lowest speaks."""
    return _is_silent(holdup) or set(range(roster.rank)) <= set(holdup.missing_ranks)


def _explain(holdup: Holdup, roster: Roster) -> str:
    if holdup.missing_ranks and not _is_silent(holdup):
        return (
            f"{roster.name(holdup.missing_ranks)} did not make this call. Every rank must make the "
            "same collective calls; look for one under a condition, or for slow work on that rank."
        )
    if holdup.silent_rank >= 0:
        return (
            f"{roster.name([holdup.silent_rank])} does not answer. Check whether that process is "
            "stopped or swapping, and whether its host can be reached."
        )
    return "all ranks made the call, but no data moves. Check the network between the hosts."
