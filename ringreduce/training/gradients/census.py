"""A *census* is one small allreduce that tells the ranks what all of them bring to an update."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from ringreduce.core.collectives.objects import gather_from_active
from ringreduce.core.collectives.submit import IN_PLACE, submit
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Sum
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import Terms
from ringreduce.training.gradients.averaging import Averaging
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.gradients.window import Window

# Each rank adds one of these to a parameter's count, so the sum shows which kinds there were.
_DENSE, _SPARSE = 1, 1 << 32


@dataclass(frozen=True)
class Census:
    share: float | None  # this rank's part of all samples, unless the ranks count equally
    dense: list[int]  # the indices of parameters with a dense gradient on some rank
    sparse: list[int]  # the indices of those with only sparse gradients
    accumulated: bool
    averaged: bool
    check_replicas: bool
    rates_differ: bool


def take_census(
    group: Group,
    params: Parameters,
    window: Window,
    terms: Terms,
    check_replicas: bool,
    learning_rate: object,
    name: str | None,
) -> Census:
    """Collective. Raises MismatchError unless all ranks give the same `terms`."""
    active, weighted = window.passes > 0, window.samples is not None
    facts = [active, weighted, window.samples or 0, window.passes > 1, not window.averaged]
    facts += [check_replicas, *_vote(window.samples), *_vote(learning_rate)]
    kinds = [0 if g is None else _SPARSE if type(g) is Rows else _DENSE for g in window.grads]
    counts = np.array([*facts, *(kinds or [0] * len(params.keys))], np.int64)
    submit(group, Kind.ALLREDUCE, counts, IN_PLACE, name, Sum, terms)

    sums, of_params = counts[: len(facts)].tolist(), counts[len(facts) :]
    active_ranks, weighted_ranks, samples, accumulating, unaveraged, checking, *votes = sums
    if 0 < weighted_ranks < active_ranks:
        omitted = gather_from_active(group, active and not weighted, "use of samples", name)
        raise MismatchError(
            f"{group.roster.name(filter(omitted.get, omitted))} called step() without samples "
            f"({terms}), and other ranks with. Pass it on every rank or on none."
        )
    equal_batches = weighted_ranks == group.roster.size and _is_unanimous(*votes[:3])
    some_dense = of_params % _SPARSE > 0
    return Census(
        share=(window.samples or 0) / samples if samples and not equal_batches else None,
        dense=np.flatnonzero(some_dense).tolist(),
        sparse=np.flatnonzero(~some_dense & (of_params > 0)).tolist(),
        accumulated=accumulating > 0,
        averaged=not unaveraged,
        check_replicas=checking > 0,
        rates_differ=not _is_unanimous(*votes[3:]),
    )


def _vote(value: object) -> list[int]:
    """Return three numbers whose sums show whether all ranks had the same value. None abstains.

    The sums give the variance of a checksum, which is short enough not to overflow on 32,768 ranks.
    """
    checksum = zlib.crc32(repr(value).encode()) >> 8
    return [0, 0, 0] if value is None else [1, checksum, checksum**2]


def _is_unanimous(voters: int, total: int, total_of_squares: int) -> bool:
    return voters * total_of_squares == total**2


def combine(
    group: Group,
    params: Parameters,
    window: Window,
    census: Census,
    how: Arithmetic,
    name: str | None,
) -> list[Gradient | None]:
    """Collective. Returns new arrays, equal on all ranks; None where no rank has a gradient."""
    averaging, own = Averaging(group, how, census.share), window.grads or [None] * len(params.keys)
    combined: dict[int, Gradient] = {}
    if chosen := census.dense:
        grads, like = [own[i] for i in chosen], [params.arrays[i] for i in chosen]
        # A sum over passes could overflow 16 bits where the average does not.
        results = averaging.of_dense(grads, like, census.accumulated, name)
        combined.update(zip(chosen, results, strict=True))
    if chosen := census.sparse:
        rows = [_rows_of(own[i], params.arrays[i]) for i in chosen]
        combined.update(zip(chosen, averaging.of_sparse(rows, name), strict=True))
    return list(map(combined.get, range(len(params.keys))))


def _rows_of(grad: Gradient | None, param: Array) -> Rows:
    return replace(Rows.of(param[:0]), shape=param.shape) if grad is None else Rows.of(grad)
