"""The other ranks, as the rounds see them. Those that have joined are left out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ringreduce._native import Ticket
from ringreduce.core.group import Group
from ringreduce.core.handles import poll, synchronize
from ringreduce.core.notices import logger
from ringreduce.core.objects import gather_from_active, gather_objects
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import ASYNC, JOINABLE
from ringreduce.training.averaging import Averaging
from ringreduce.training.passes.notes import Note, Notes

# It is the detail of a round's first exchange, so stall messages show it.
RULE = "ranks must run the same number of backward passes outside optimizer.no_sync()"


@dataclass(frozen=True)
class Peers:
    group: Group

    @property
    def rank(self) -> int:
        return self.group.roster.rank

    @property
    def size(self) -> int:
        return self.group.roster.size

    def name(self, ranks: Iterable[int]) -> str:
        return self.group.roster.name(ranks)

    def tell(self, note: Note, wait: bool) -> Any:
        """Open a round. The result is for `has_heard` and `hear`."""
        mode = JOINABLE | ASYNC * (not wait)
        return gather_objects(self.group, (self.rank, note), RULE, "gradients", mode)

    def has_heard(self, told: Any) -> bool:
        return type(told) is not Ticket or poll(told)

    def hear(self, told: Any) -> Notes:
        return dict(synchronize(told) if type(told) is Ticket else told)

    def gather(self, thing: Any, purpose: str) -> dict[int, Any]:
        return gather_from_active(self.group, thing, purpose, purpose)

    def averaging(self, how: Arithmetic, share: float | None) -> Averaging:
        return Averaging(self.group, how, share)

    def notice(self, text: str) -> None:
        logger.warning("%s", text)
