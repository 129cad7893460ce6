"""Finds non-finite gradients, and the ranks that they came from."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ringreduce.core.collectives.objects import gather_from_active
from ringreduce.core.groups.group import Group
from ringreduce.training.checks.findings import Diagnosis
from ringreduce.training.gradients.rows import Gradient, values_of


def explain_nonfinite(
    group: Group,
    keys: Sequence[object],
    finite: Sequence[object],
    first_fault: Callable[[int], float],
    name: str | None = None,
) -> Diagnosis | None:
    """Say which gradient is not finite and which ranks caused that, or return None.

    `finite` says whether each combined gradient is finite, and is the same on all ranks. The caller
    computes all answers first, since reading one waits for the GPU. `first_fault(index)` gives the
    first reduction in which this rank sent a non-finite value, or infinity if it never did. Only
    the earliest counts, since every rank sends such values afterwards.
    """
    bad = [index for index, answer in enumerate(finite) if not answer]
    if not bad:
        return None
    first = bad[0]
    at_fault = gather_from_active(group, first_fault(first), "overflow", name)
    ranks = [rank for rank, when in at_fault.items() if when == min(at_fault.values()) < math.inf]
    cause = f"is not finite for {group.roster.name(ranks)}" if ranks else "overflowed when combined"
    others = f" ({len(bad) - 1} more parameters are affected)" if len(bad) > 1 else ""
    return Diagnosis(f"the gradient of parameter {keys[first]!r} {cause}{others}", min(at_fault))


def is_finite(grad: Gradient | None) -> object:
    return grad is None or np.isfinite(values_of(grad)).all()
