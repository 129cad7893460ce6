"""The collective operations on arrays.

Each offers its arguments straight to the engine, which takes plain arrays and answers None to
anything else. Only then are the arguments examined, and converted or refused.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from ringreduce._native import Kind
from ringreduce.core.arrays import Staged
from ringreduce.core.checks import whole_number
from ringreduce.core.group import Group
from ringreduce.core.ops import Average, ReduceOp, checked_op
from ringreduce.core.world import world

T = TypeVar("T")


def allreduce(tensor: Any, *, op: ReduceOp = Average, name: str | None = None) -> Any:
    """Combine `tensor` over all ranks, element by element, and return the result on each.

    An array gives a new array, and a scalar gives a scalar. The average of integers is float64.
    """
    return reduce(world(), tensor, op, name, False, False)


def allreduce_(tensor: T, *, op: ReduceOp = Average, name: str | None = None) -> T:
    """Like `allreduce`, but write the result into `tensor` and return it."""
    # What `reduce` does, unrolled: its two calls would add a fifth to the time of a small array.
    group = world()
    outcome = group.engine.allreduce(tensor, op, name, False, True, "")
    if outcome is None:
        reduce(group, tensor, op, name, False, True)
    elif outcome is not tensor:
        group.finish(outcome, name)
    return tensor


def grouped_allreduce(
    tensors: Sequence[Any], *, op: ReduceOp = Average, name: str | None = None
) -> list[Any]:
    """Reduce several tensors in one transfer, with the results that `allreduce` gives for each."""
    results: list[Any] = reduce(world(), tensors, op, name, True, False)
    return results


def grouped_allreduce_(
    tensors: Sequence[T], *, op: ReduceOp = Average, name: str | None = None
) -> list[T]:
    """Like `grouped_allreduce`, but write the results into `tensors` and return those."""
    results: list[T] = reduce(world(), tensors, op, name, True, True)
    return results


def broadcast(tensor: Any, root_rank: int, *, name: str | None = None) -> Any:
    """Return a copy of `root_rank`'s tensor. All ranks pass the same shape and dtype."""
    return spread(world(), tensor, root_rank, name, False, False)


def broadcast_(tensor: T, root_rank: int, *, name: str | None = None) -> T:
    """Like `broadcast`, but write the result into `tensor` and return it."""
    spread(world(), tensor, root_rank, name, False, True)
    return tensor


def allgather(tensor: Any, *, name: str | None = None) -> Any:
    """Join all ranks' tensors along the first dimension, in which they may differ, in rank order.

    A scalar counts as one row.
    """
    group = world()
    outcome = group.engine.allgather(tensor, name, False, "")
    if outcome is not None:
        return group.finish(outcome, name)
    with group.refusing(Kind.ALLGATHER, name):
        staged = Staged(tensor, grouped=False, in_place=False)
    return staged.deliver(group.finish(group.engine.allgather(staged.arrays, name, True, ""), name))


def barrier() -> None:
    """Return once every rank has called this."""
    group = world()
    group.finish(group.engine.barrier(), None)


def reduce(
    group: Group,
    tensors: Any,
    op: ReduceOp,
    name: str | None,
    grouped: bool,
    in_place: bool,
    detail: str = "",
) -> Any:
    """`detail` is any further condition that the ranks must agree on."""
    outcome = group.engine.allreduce(tensors, op, name, grouped, in_place, detail)
    if outcome is not None:
        return group.finish(outcome, name)
    with group.refusing(Kind.ALLREDUCE, name):
        staged = Staged(tensors, grouped=grouped, in_place=in_place, op=checked_op(op))
    outcome = group.engine.allreduce(
        staged.arrays, op, name, True, in_place, detail + staged.detail
    )
    return staged.deliver(group.finish(outcome, name))


def spread(
    group: Group,
    tensors: Any,
    root_rank: int,
    name: str | None,
    grouped: bool,
    in_place: bool,
    detail: str = "",
) -> Any:
    outcome = group.engine.broadcast(tensors, root_rank, name, grouped, in_place, detail)
    if outcome is not None:
        return group.finish(outcome, name)
    with group.refusing(Kind.BROADCAST, name):
        root = checked_root(group, root_rank)
        staged = Staged(tensors, grouped=grouped, in_place=in_place)
    outcome = group.engine.broadcast(staged.arrays, root, name, True, in_place, detail)
    return staged.deliver(group.finish(outcome, name))


def checked_root(group: Group, root_rank: object) -> int:
    root = whole_number(root_rank, "root_rank")
    if root >= group.roster.size:
        raise ValueError(f"invalid root rank {root}: the ranks are 0 to {group.roster.size - 1}")
    return root
