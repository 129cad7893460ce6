"""Combines all ranks' windows into the gradients of one update."""

from dataclasses import dataclass

import numpy as np

from ringreduce.core.arrays import Array, working_dtype
from ringreduce.core.calls import Kind
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.objects import gather_from_active
from ringreduce.core.ops import Average, Sum
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import IN_PLACE, JOINABLE, submit, submit_by_device
from ringreduce.training.parameters import Parameters
from ringreduce.training.rows import Gradient, Rows, dense
from ringreduce.training.window import Window, scaled

# What a rank adds to a parameter's count. Their sum says which kinds there were.
_DENSE, _SPARSE = 1, 1 << 32


@dataclass(frozen=True)
class Census:
    """What the ranks, taken together, bring to an update."""

    samples: int | None
    dense: list[int]  # the indices of parameters with a dense gradient on some rank
    sparse: list[int]  # and of those with sparse ones only
    accumulated: bool
    averaged: bool
    check_replicas: bool


def take_census(
    group: Group,
    params: Parameters,
    window: Window,
    detail: str,
    check_replicas: bool,
    name: str | None,
) -> Census:
    """Collective. Raises MismatchError unless all ranks give the same `detail`."""
    active, weighted = window.passes > 0, window.samples is not None
    kinds = [0 if g is None else _SPARSE if type(g) is Rows else _DENSE for g in window.grads]
    facts = [active, weighted, window.samples or 0, window.passes > 1, not window.averaged]
    counts = np.array([*facts, check_replicas, *(kinds or [0] * len(params.keys))], np.int64)
    submit(group, Kind.ALLREDUCE, counts, IN_PLACE, name, Sum, detail)

    active_ranks, weighted_ranks, samples, accumulating, unaveraged, checking = counts[:6].tolist()
    if 0 < weighted_ranks < active_ranks:
        omitted = gather_from_active(group, active and not weighted, "use of samples", name)
        raise MismatchError(
            f"{group.roster.name(filter(omitted.get, omitted))} called step() without samples "
            f"({detail}), and other ranks with. Pass it on every rank or on none."
        )
    some_dense = counts[6:] % _SPARSE > 0
    return Census(
        samples=samples if weighted_ranks else None,
        dense=np.flatnonzero(some_dense).tolist(),
        sparse=np.flatnonzero(~some_dense & (counts[6:] > 0)).tolist(),
        accumulated=accumulating > 0,
        averaged=not unaveraged,
        check_replicas=checking > 0,
    )


def combine(
    group: Group,
    params: Parameters,
    window: Window,
    census: Census,
    how: Arithmetic,
    name: str | None,
) -> list[Gradient | None]:
    """Collective. Returns new arrays, equal on all ranks; None where no rank has a gradient."""
    weight = 1.0
    if census.samples:
        # Exactly 1 for equal batches, which then cost no multiplication and no rounding.
        weight = (window.samples or 0) * group.roster.size / census.samples
    # A weight above 1, or a sum over passes, could overflow 16 bits where the average does not.
    widen = census.samples is not None or census.accumulated
    own = window.grads or (None,) * len(params.keys)

    def whole(index: int) -> Array:
        param, grad = params.arrays[index], own[index]
        dtype = working_dtype(param.dtype) if widen else param.dtype
        if grad is None:
            return np.zeros_like(param, dtype, order="C")
        return dense(grad.astype(dtype, copy=False) if weight == 1 else scaled(grad, weight))

    def rows(index: int) -> tuple[Array, Array]:
        grad = params.arrays[index][:0] if own[index] is None else own[index]
        assert grad is not None
        part = Rows.of(scaled(grad, weight / group.roster.size if how.op is Average else weight))
        return part.indices, part.values

    combined: list[Gradient | None] = [None] * len(params.keys)
    with np.errstate(all="ignore"):
        if census.dense:
            with group.refusing(Kind.ALLREDUCE, name):
                sent = list(map(whole, census.dense))
            sums = submit_by_device(group, Kind.ALLREDUCE, sent, 0, how.simplest, "gradients", name)
            for index, result in zip(census.dense, sums, strict=True):
                combined[index] = result
        if census.sparse:
            with group.refusing(Kind.ALLGATHER, name):
                sent = [array for index in census.sparse for array in rows(index)]
            parts = iter(
                submit_by_device(group, Kind.ALLGATHER, sent, JOINABLE, None, "gradients", name)
            )
            for index in census.sparse:
                combined[index] = Rows(next(parts), next(parts), params.arrays[index].shape)
    return combined
