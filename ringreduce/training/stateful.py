"""The state of training, which can be set aside, brought back, and made equal on all ranks."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from ringreduce.core.collectives.objects import spread_object
from ringreduce.core.groups.group import Group


class Part:
    """The state of one object. What `read` returns may still share memory with that object."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.read, self.write = read, write

    def sync(self, group: Group, root_rank: int) -> None:
        """Collective. A subclass may know a cheaper way than pickling."""
        self.write(spread_object(group, self.read, root_rank, "state"))

    def restore(self, snapshot: Any) -> None:
        """Load a copy, since an object may keep what it loads and the snapshot may be reused."""
        self.write(copy.deepcopy(snapshot))

    def copy_of(self, state: Any, old: Any) -> Any:
        """Copy what `read` gave, using the memory of the `old` copy. New pages would be slow."""
        if isinstance(state, dict):
            copied, olds = copy.copy(state), old if isinstance(old, dict) else {}
            for key, value in state.items():
                copied[key] = self.copy_of(value, olds.get(key))
            return copied
        if type(state) in (list, tuple):
            earlier = chain(old if type(old) is type(state) else (), repeat(None))
            return type(state)(map(self.copy_of, state, earlier))
        return self.copy_of_leaf(state, old)

    def copy_of_leaf(self, leaf: Any, old: Any) -> Any:
        are_arrays = type(leaf) is type(old) is np.ndarray and not leaf.dtype.hasobject
        if are_arrays and (leaf.shape, leaf.dtype) == (old.shape, old.dtype):
            np.copyto(old, leaf)
            return old
        return copy.deepcopy(leaf)

    def global_step(self) -> int | None:
        """Return None unless this is a wrapped optimizer's."""
        return None

    def is_accumulating(self) -> bool:
        """Has this rank gradients for a coming update? No snapshot holds the other ranks'."""
        return False


class TrainingState:
    """Every rank must give matching parts, in the same order."""

    def __init__(self, parts: Iterable[Part]) -> None:
        self.parts = list(parts)

    def snapshot(self, reusing: Sequence[Any] = ()) -> list[Any]:
        """Return a copy that further training does not change, in place of an earlier one."""
        # Reading can fail, so nothing is overwritten until all has been read.
        states = [part.read() for part in self.parts]
        olds = chain(reusing, repeat(None))
        return [
            p.copy_of(each, old) for p, each, old in zip(self.parts, states, olds, strict=False)
        ]

    def restore(self, snapshot: list[Any]) -> None:
        for part, state in zip(self.parts, snapshot, strict=True):
            part.restore(state)

    def sync(self, group: Group, root_rank: int) -> None:
        """Collective. Gives every rank the state that `root_rank` has now."""
        for part in self.parts:
            part.sync(group, root_rank)
