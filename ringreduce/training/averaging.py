"""Combines all ranks' windows into the gradients of one update."""

from dataclasses import dataclass

import numpy as np

from ringreduce.core.arrays import Array, working_dtype
from ringreduce.core.calls import Kind
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.objects import gather_from_active
from ringreduce.core.ops import Sum
from ringreduce.core.staging import Arithmetic
from ringreduce.core.submit import IN_PLACE, submit, submit_by_device
from ringreduce.training.parameters import Parameters
from ringreduce.training.window import Window, scaled


@dataclass(frozen=True)
class Census:
    """What the ranks, taken together, bring to an update."""

    samples: int | None
    used: list[int]  # the indices of parameters with a gradient on some rank
    accumulated: bool
    check_replicas: bool


def census_detail(number: int, params: Parameters, global_step: int) -> str:
    return f"optimizer {number} at global step {global_step} with {params.summary()}"


def take_census(
    group: Group, params: Parameters, window: Window, detail: str, check_replicas: bool
) -> Census:
    """Collective. Raises MismatchError unless all ranks give the same `census_detail`."""
    active, weighted = window.passes > 0, window.samples is not None
    present = [grad is not None for grad in window.grads] or [False] * len(params.keys)
    own = [active, weighted, window.samples or 0, window.passes > 1, check_replicas, *present]
    counts = np.array(own, np.int64)
    submit(group, Kind.ALLREDUCE, counts, IN_PLACE, None, Sum, detail)

    active_ranks, weighted_ranks, samples, accumulating_ranks, checking_ranks = counts[:5].tolist()
    if 0 < weighted_ranks < active_ranks:
        omitted = gather_from_active(group, active and not weighted, "use of samples")
        raise MismatchError(
            f"{group.roster.name(filter(omitted.get, omitted))} called step() without samples "
            f"({detail}), and other ranks with. Pass it on every rank or on none."
        )
    return Census(
        samples=samples if weighted_ranks else None,
        used=np.flatnonzero(counts[5:]).tolist(),
        accumulated=accumulating_ranks > 0,
        check_replicas=checking_ranks > 0,
    )


def combine(
    group: Group, params: Parameters, window: Window, census: Census, how: Arithmetic
) -> list[Array | None]:
    """Collective. Returns new arrays, equal on all ranks; None where no rank has a gradient."""
    weight = 1.0
    if census.samples:
        # Exactly 1 for equal batches, which then cost no multiplication and no rounding.
        weight = (window.samples or 0) * group.roster.size / census.samples
    # A weight above 1, or a sum over passes, could overflow 16 bits where the average does not.
    widen = census.samples is not None or census.accumulated

    def contribution(index: int) -> Array:
        param, grad = params.arrays[index], window.grads[index] if window.grads else None
        dtype = working_dtype(param.dtype) if widen else param.dtype
        if grad is None:
            return np.zeros_like(param, dtype, order="C")
        return grad.astype(dtype, copy=False) if weight == 1 else scaled(grad, weight)

    combined: list[Array | None] = [None] * len(params.keys)
    with np.errstate(all="ignore"):
        with group.refusing(Kind.ALLREDUCE):
            contributions = [contribution(index) for index in census.used]
        results = submit_by_device(
            group, Kind.ALLREDUCE, contributions, 0, how.simplest, "gradients"
        )
        for index, result in zip(census.used, results, strict=True):
            combined[index] = result.astype(params.arrays[index].dtype, copy=False)
    return combined
