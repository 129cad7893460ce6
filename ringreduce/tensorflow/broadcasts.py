"""Brings every rank's variables and objects in line with one rank's."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from ringreduce.core.collectives import objects
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.tensorflow import bridge, errors
from ringreduce.tensorflow.collectives import placed_on
from ringreduce.tensorflow.graph import is_for_session, unconverted
from ringreduce.tensorflow.operations import GraphCall
from ringreduce.training.wrapper import variables_in


@unconverted
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[tf.Tensor]:
    """Give the variables `root_rank`'s values, and return those."""
    call = GraphCall(process_set, name)
    with call.checking(Kind.BROADCAST):
        targets = list(map(bridge.plain, variables_in(variables)))
    values = call.values_of_root(targets, root_rank)
    return [
        tf.convert_to_tensor(target.assign(value))
        for target, value in zip(targets, values, strict=True)
    ]


@unconverted
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Give the variables `root_rank`'s values. For a session, return the operation to run."""
    values = broadcast_(variables, root_rank, process_set=process_set)
    return tf.group(values) if is_for_session() else None


def broadcast_global_variables(root_rank: int) -> Any:
    """The operation that broadcasts all of a tf.compat.v1 graph's variables."""
    if not is_for_session():
        raise RuntimeError(
            "broadcast_global_variables is for tf.compat.v1 graphs. Call broadcast_variables with "
            "the model's variables and the optimizer's."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """Broadcasts all variables once a session has initialised or restored them."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with placed_on(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return `root_rank`'s object. It runs at once, and needs no session."""
    with errors.as_horovods():
        return objects.broadcast_object(obj, root_rank, name=name, process_set=process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object`, as a function of the object alone."""
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set
    )


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Return a list with each rank's object. It runs at once, and needs no session."""
    with errors.as_horovods():
        return objects.allgather_object(obj, name=name, process_set=process_set)
