"""Brings every rank's model and optimizer in line with one rank's."""

from collections.abc import Iterable, Mapping
from typing import Any

from ringreduce.core.calls import Kind
from ringreduce.core.group import Group
from ringreduce.core.objects import spread_object
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.submit import IN_PLACE, submit_by_device
from ringreduce.training.parameters import Arrays, Parameters


def broadcast_parameters(
    params: Arrays, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite each rank's `params`, a dict or a list of arrays, with those of `root_rank`."""
    spread_parameters(group_of(process_set), params, root_rank)


def spread_parameters(group: Group, params: Arrays, root_rank: int) -> None:
    with group.refusing(Kind.BROADCAST):
        flat = Parameters(params)
    submit_by_device(group, Kind.BROADCAST, flat.arrays, IN_PLACE, root_rank, flat.summary())
    flat.give_back()


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def check_has_state(optimizer: object) -> None:
    if not has_state(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} has no state_dict and load_state_dict. Pass the "
            "DistributedOptimizer, or an optimizer that has both."
        )


def check_joinable(stateful: Iterable[object]) -> None:
    for thing in stateful:
        if not (has_state(thing) or isinstance(thing, Mapping | list | tuple)):
            raise TypeError(
                f"join cannot copy {type(thing).__name__} objects. Pass a dict or a list of "
                "arrays, or an object with state_dict and load_state_dict."
            )


def broadcast_optimizer_state(
    optimizer: Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Load `root_rank`'s optimizer state on every rank: the global step, options and buffers."""
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER):
        check_has_state(optimizer)
    state = spread_object(group, optimizer.state_dict, root_rank, "optimizer state")
    # On the root too, so that all ranks drop their accumulated passes together.
    optimizer.load_state_dict(state)
