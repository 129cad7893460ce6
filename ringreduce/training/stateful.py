"""The state of training, which can be set aside, brought back, and made equal on all ranks."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from ringreduce.core.collectives.objects import spread_object
from ringreduce.core.groups.group import Group


class Part:
    """The state of one object. What `read` returns may still share memory with that object."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.read, self.write = read, write

    def sync(self, group: Group, root_rank: int) -> None:
        """Collective. A subclass may know a cheaper way than pickling."""
        self.write(spread_object(group, self.read, root_rank, "state"))


class State:
    """Every rank must give matching parts, in the same order."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self._parts = list(parts)

    def snapshot(self) -> list[Any]:
        """Return a copy that further training does not change."""
        return copy.deepcopy([part.read() for part in self._parts])

    def restore(self, snapshot: list[Any]) -> None:
        """Load a copy, since an object may keep what it loads and the snapshot may be reused."""
        for part, state in zip(self._parts, snapshot, strict=True):
            part.write(copy.deepcopy(state))

    def sync(self, group: Group, root_rank: int) -> None:
        """Collective. Gives every rank the state that `root_rank` has now."""
        for part in self._parts:
            part.sync(group, root_rank)
