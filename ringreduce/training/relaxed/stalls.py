"""Words the stall messages for a rank that waits for enough others to offer gradients."""

from ringreduce._native import Holdup, Ticket
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.stalls import StallWatch
from ringreduce.training.relaxed.quorum import Quorum, Then


class QuorumWatch(StallWatch):
    """No operation is pending in such a wait, so the agent puts this on a finished one's ticket."""

    def __init__(self, group: Group, quorum: Quorum) -> None:
        super().__init__(group.roster, group.settings, group.rendezvous)
        self._quorum = quorum

    def _what(self, ticket: Ticket) -> str:
        calls = {None: "step", Then.FLUSH: "flush", Then.JOIN: "join"}
        call = calls[self._quorum.away.get(self._roster.rank)]
        return f"optimizer.{call}() [{self._quorum.rule}]"

    def _why(self, ticket: Ticket, holdup: Holdup) -> str:
        return (
            f"{self._roster.name(self._quorum.computing())} did not call step, flush or join. Look "
            "for slow work there, for a loop that ended without optimizer.join(), or for a "
            "collective between steps, which needs optimizer.flush() before it."
        )
