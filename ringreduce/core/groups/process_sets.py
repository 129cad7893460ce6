"""Subsets of the job's ranks, on which collectives can run."""

import weakref
from collections.abc import Iterable
from typing import Any

from ringreduce.core.bootstrap.start import is_communicator
from ringreduce.core.checks import whole_number
from ringreduce.core.groups.group import Group

_all_sets: "weakref.WeakSet[ProcessSet]" = weakref.WeakSet()


class ProcessSet:
    """Some ranks, given as a list or as an mpi4py communicator.

    Register it with `init(process_sets=[...])` or `add_process_set`, then pass it as `process_set`.

    It has `ranks`, `process_set_id` and `mpi_comm`. With a communicator from `Split`, each rank
    gets the set of its own part. A `root_rank` is always a rank of the job. On the CPU, different
    sets run independently.
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.mpi_comm: Any = None
        # The ranks are sorted. Those of a communicator are known only once the set is registered.
        self.ranks: list[int] | None = None
        self._asked_for: list[int] | None = None  # An elastic job may have lost some of these.
        self._group: Group | None = None  # Only members have one, while the set is registered.
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
        else:
            self.ranks = sorted(checked_ranks(ranks_or_comm, "a process set"))
        _all_sets.add(self)

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Let objects that hold a set be copied and saved. A copy is the registered set itself."""
        return _set_of, (None if self is global_process_set else self.ranks,)

    def size(self) -> int | None:
        """The number of members, or None if it is not registered."""
        return None if self.process_set_id is None else len(self.ranks or ())

    def rank(self) -> int | None:
        """This process's place among the members, or None if it is not one."""
        return self._group.roster.rank if self._group else None

    def included(self) -> bool | None:
        """Is this process a member? None if the set is not registered."""
        return None if self.process_set_id is None else self._group is not None


def checked_ranks(ranks: Any, what: str) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"{what} takes a list of ranks or an mpi4py communicator, not {ranks!r}")
    numbers = [whole_number(rank, "a rank") for rank in ranks]
    if not numbers or len(set(numbers)) < len(numbers):
        raise ValueError(f"{what} takes one rank or more, each once, not {numbers}")
    return numbers


global_process_set = ProcessSet([0])
global_process_set.ranks = None


def _set_of(ranks: list[int] | None) -> ProcessSet:
    """Pickles refer to this function by name, so renaming it would break them."""
    if ranks is None:
        return global_process_set
    registered = (s for s in _all_sets if s.process_set_id is not None and s.ranks == ranks)
    return next(registered, None) or ProcessSet(ranks)


def set_with_id(process_set_id: int) -> ProcessSet:
    group_of(global_process_set)
    for each in _all_sets:
        if each.process_set_id == process_set_id:
            return each
    raise ValueError(f"no process set has the id {process_set_id!r}. Pass a set's process_set_id.")


def group_of(process_set: ProcessSet) -> Group:
    group = getattr(process_set, "_group", None)
    if isinstance(group, Group):
        return group
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if global_process_set._group is None:
        raise ValueError("ringreduce has not been initialized; call ringreduce.init() first")
    if process_set.process_set_id is None:
        raise ValueError(
            f"{process_set} is not registered. Pass it to add_process_set, on every rank, first."
        )
    raise ValueError(
        f"rank {global_process_set.rank()} is not a member of the provided process set, which has "
        f"ranks {process_set.ranks}. Make the call only where process_set.included() is true."
    )
