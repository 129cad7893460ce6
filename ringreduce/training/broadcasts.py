"""Brings every rank's model and optimizer in line with one rank's."""

from typing import Any

from ringreduce._native import Kind
from ringreduce.core.collectives import spread
from ringreduce.core.objects import spread_object
from ringreduce.core.world import world
from ringreduce.training.parameters import Arrays, Parameters


def broadcast_parameters(params: Arrays, root_rank: int = 0) -> None:
    """Overwrite each rank's `params`, a dict or a list of arrays, with those of `root_rank`."""
    group = world()
    with group.refusing(Kind.BROADCAST):
        flat = Parameters(params)
    spread(group, flat.arrays, root_rank, None, True, True, flat.summary())


def broadcast_optimizer_state(optimizer: Any, root_rank: int = 0) -> None:
    """Load `root_rank`'s optimizer state on every rank: the global step, options and buffers."""
    group = world()
    with group.refusing(Kind.ALLGATHER):
        if not (hasattr(optimizer, "state_dict") and hasattr(optimizer, "load_state_dict")):
            raise TypeError(
                f"{type(optimizer).__name__} has no state_dict and load_state_dict. Pass the "
                "DistributedOptimizer, or an optimizer that has both."
            )
    state = spread_object(group, optimizer.state_dict, root_rank, None, "optimizer state")
    # On the root too, so that all ranks drop their accumulated passes together.
    optimizer.load_state_dict(state)
