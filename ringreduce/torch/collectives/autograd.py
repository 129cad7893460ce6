"""The gradients of the collectives, as Horovod defines them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.collectives.submit import GROUPED
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Average, Sum
from ringreduce.horovod_api.options import chosen_op
from ringreduce.torch.collectives import operations

_Transform = Callable[[list[Tensor]], Sequence[Tensor]]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Transform, backward: _Transform, *tensors: Tensor) -> Any:
        ctx.backward_collective = backward
        return tuple(forward(list(tensors)))

    @staticmethod
    @operations.eager
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.backward_collective(list(grads))


def _apply(run: Callable[[Any], Any], backward: _Transform, tensors: Any, mode: int) -> Any:
    """`run` takes and returns a tensor or, if GROUPED, a list."""
    given = tensors if mode & GROUPED else [tensors]
    traced = isinstance(given, Sequence) and any(getattr(t, "requires_grad", 0) for t in given)
    if not traced or not torch.is_grad_enabled():
        return run(tensors)
    apply: Callable[..., tuple[Tensor, ...]] = _Differentiable.apply
    if mode & GROUPED:
        return list(apply(run, backward, *given))
    return apply(lambda one: [run(one[0])], backward, tensors)[0]


def allreduce(group: Group, tensors: Any, mode: int, name: str | None, *how: Any) -> Any:
    """`how` is the op, `average`, the two scales and the compression."""
    return _apply(
        lambda given: operations.reduce(group, Kind.ALLREDUCE, given, mode, name, *how),
        lambda grads: allreduce(group, grads, GROUPED, None, *how),
        tensors,
        mode,
    )


def allgather(group: Group, tensors: Any, mode: int, name: str | None) -> Any:
    shapes: list[torch.Size] = []

    def run(given: Any) -> Any:
        result = operations.run(group, Kind.ALLGATHER, given, mode, name)
        shapes.extend(each.shape for each in (given if mode & GROUPED else [given]))
        return result

    def backward(grads: list[Tensor]) -> list[Tensor]:
        rows = torch.tensor([[shape[0] if shape else 1 for shape in shapes]])
        everyone = operations.run(group, Kind.ALLGATHER, rows, 0)
        starts = everyone[: group.roster.rank].sum(0).tolist()
        means = allreduce(group, grads, GROUPED, None, Average)
        parts = zip(means, starts, rows[0].tolist(), shapes, strict=True)
        return [mean.narrow(0, start, count).reshape(shape) for mean, start, count, shape in parts]

    return _apply(run, backward, tensors, mode)


def broadcast(group: Group, tensor: Any, root_rank: int, name: str | None) -> Any:
    def backward(grads: list[Tensor]) -> list[Tensor]:
        mean = allreduce(group, grads[0], 0, None, Average)
        is_root = group.roster.job_ranks[group.roster.rank] == root_rank
        return [mean if is_root else torch.zeros_like(mean)]

    def run(given: Tensor) -> Any:
        return operations.run(group, Kind.BROADCAST, given, 0, name, root_rank)

    return _apply(run, backward, tensor, 0)


def alltoall(group: Group, tensor: Any, splits: Any, name: str | None) -> tuple[Tensor, Tensor]:
    received: list[Tensor] = []

    def run(given: Tensor) -> Any:
        rows, counts = operations.alltoall(group, given, splits, 0, name)
        received.append(counts)
        return rows

    rows = _apply(run, lambda grads: alltoall(group, grads[0], received[0], None)[:1], tensor, 0)
    return rows, received[0]


def reducescatter(
    group: Group, tensors: Any, mode: int, name: str | None, op: Any, *how: Any
) -> Any:
    """`how` is the two scales and the compression."""

    def backward(grads: list[Tensor]) -> Any:
        factor = how[0] * how[1] * (group.roster.size if chosen_op(op) is Sum else 1)
        return allgather(group, [grad * factor for grad in grads], GROUPED, None)

    def run(given: Any) -> Any:
        return operations.reduce(group, Kind.REDUCESCATTER, given, mode, name, op, None, *how)

    return _apply(run, backward, tensors, mode)
