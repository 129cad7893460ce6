"""Brings every rank's model and optimizer in line with one rank's."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ringreduce.core.collectives.objects import spread_object
from ringreduce.core.collectives.submit import IN_PLACE, submit_by_device
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.tensors.devices import beside, is_on_gpu, to_host
from ringreduce.core.terms import Terms
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.gradients.parameters import Arrays, Parameters
from ringreduce.training.stateful import Part


def broadcast_parameters(
    params: Arrays, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite each rank's `params`, a dict or a list of arrays, with those of `root_rank`."""
    spread_parameters(group_of(process_set), params, root_rank)


def spread_parameters(group: Group, params: Arrays, root_rank: int) -> None:
    with group.refusing(Kind.ALLGATHER):
        flat = Parameters(params)
    named = zip(flat.keys, flat.arrays, strict=True)
    own = [StateEntry(str(key), array.dtype.name, array.shape) for key, array in named]
    theirs = entries_of_root(group, own, root_rank)
    with group.refusing(Kind.BROADCAST):
        check_entries(own, theirs, root_rank)
    submit_by_device(group, Kind.BROADCAST, flat.arrays, IN_PLACE, root_rank, Terms("parameters"))
    flat.give_back()
    restart_schedules()


class KeptOnHost(Part):
    """Its snapshots are in host memory, since a GPU seldom has room for a second model.

    Its `write` must copy what it is given.
    """

    def copy_of_leaf(self, leaf: Any, old: Any) -> Any:
        return to_host(leaf) if is_on_gpu(leaf) else super().copy_of_leaf(leaf, old)

    def restore(self, snapshot: Any) -> None:
        self.write(snapshot)


class ArraysInPlace(KeptOnHost):
    """A dict or a list of arrays, which keep their memory."""

    def __init__(self, arrays: Callable[[], Arrays]) -> None:
        super().__init__(lambda: Parameters(arrays()).arrays, self._write)
        self._arrays = arrays

    def _write(self, values: Any) -> None:
        params = Parameters(self._arrays())
        for array, value in zip(params.arrays, values, strict=True):
            array[...] = beside(value, array)
        params.give_back()

    def sync(self, group: Group, root_rank: int) -> None:
        spread_parameters(group, self._arrays(), root_rank)


class StateEntry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...] | None  # None if it has not been made yet


def entries_of_root(group: Group, own: list[StateEntry], root_rank: int) -> list[StateEntry]:
    return list(spread_object(group, lambda: own, root_rank, "names and shapes"))


def check_entries(own: list[StateEntry], theirs: list[StateEntry], root_rank: int) -> None:
    """Call this within `group.refusing`, so that all ranks learn which entry is at fault."""
    if own == theirs:
        return
    here, there = ({entry.name: entry for entry in each} for each in (own, theirs))
    odd = [name for name in there | here if here.get(name) != there.get(name)]
    name = odd[0] if odd else next(a.name for a, b in zip(own, theirs, strict=False) if a != b)

    def described(entry: StateEntry | None) -> str:
        return f"{entry.dtype} {entry.shape}" if entry else "missing"

    fault = f"is {described(here.get(name))}, but {described(there.get(name))}"
    raise MismatchError(
        f"Mismatched parameters: {name!r} {fault if odd else 'has another place than'} on root "
        f"rank {root_rank}. Build the same model on every rank, or leave that entry out."
    )


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def check_has_state(optimizer: object) -> None:
    if not has_state(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} has no state_dict and load_state_dict. Pass the "
            "DistributedOptimizer, or an optimizer that has both."
        )


def check_joinable(thing: object) -> None:
    if not (has_state(thing) or isinstance(thing, Mapping | list | tuple)):
        raise TypeError(
            f"join cannot copy {type(thing).__name__} objects. Pass a dict or a list of arrays, or "
            "an object with state_dict and load_state_dict."
        )


def broadcast_optimizer_state(
    optimizer: Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Load `root_rank`'s optimizer state on every rank: the global step, options and buffers."""
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER):
        check_has_state(optimizer)
    if getattr(optimizer, "_shards", None):  # No rank has all of its state to send.
        optimizer._broadcast_state(group, root_rank)
        return
    state = spread_object(group, optimizer.state_dict, root_rank, "optimizer state")
    # On the root too, so that all ranks drop their accumulated passes together.
    optimizer.load_state_dict(state)
