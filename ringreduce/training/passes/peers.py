"""All that a meeting (see meeting.py) needs to talk to the ranks that have not joined."""

import functools
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ringreduce._native import Ticket
from ringreduce.core.collectives.handles import poll, synchronize
from ringreduce.core.collectives.objects import gather_from_active, gather_objects
from ringreduce.core.collectives.submit import ASYNC, JOINABLE
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.training.gradients.averaging import Averaging
from ringreduce.training.passes.notes import Note

# Stall messages show this as the purpose of a meeting's first collective.
RULE = "ranks must run the same number of backward passes outside optimizer.no_sync()"
# Most notes are the same on every rank and at every step.
_packed = functools.lru_cache(maxsize=16)(pickle.dumps)
_unpacked = functools.lru_cache(maxsize=64)(pickle.loads)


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

    def tell(self, note: Note, more: object, wait: bool) -> Any:
        """Send this rank's note to all. Pass the result to `has_heard` and `hear`."""
        message, mode = (self.rank, _packed(note), more), JOINABLE | ASYNC * (not wait)
        return gather_objects(self.group, message, RULE, "gradients", mode)

    def has_heard(self, told: Any) -> bool:
        return type(told) is not Ticket or poll(told)

    def hear(self, told: Any) -> list[tuple[int, Note, Any]]:
        """Wait for all notes, and return (rank, note, more) for each rank."""
        messages = synchronize(told) if type(told) is Ticket else told
        return [(rank, _unpacked(note), more) for rank, note, more in messages]

    def gather(self, thing: Any, purpose: str) -> dict[int, Any]:
        return gather_from_active(self.group, thing, purpose, purpose)

    def averaging(self, how: Arithmetic, share: float | None) -> Averaging:
        return Averaging(self.group, how, share)

    def notice(self, text: str) -> None:
        logger.warning("%s", text)
