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
    """Say what is wrong, or return None.

    `finite` has the answer for each combined gradient, which is the same on all ranks. Reading the
    first waits for a GPU, so all are asked for beforehand. `first_fault` says, for one of them, in
    which reduction this rank first sent a value that was not finite, or infinity for none. In the
    later ones every rank does.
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
