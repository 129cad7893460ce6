"""Finds non-finite gradients, and the ranks that they came from."""

from collections.abc import Callable, Sequence

import numpy as np

from ringreduce.core.group import Group
from ringreduce.core.objects import gather_from_active
from ringreduce.training.findings import Finding
from ringreduce.training.rows import Gradient, values_of


def explain_nonfinite(
    group: Group,
    keys: Sequence[object],
    finite: Sequence[object],
    own_is_finite: Callable[[int], object],
    name: str | None = None,
) -> Finding | None:
    """Say what is wrong, or return None.

    `finite` has the answer for each combined gradient, which is the same on all ranks. Reading the
    first waits for a GPU, so all are asked for beforehand.
    """
    bad = [index for index, answer in enumerate(finite) if not answer]
    if not bad:
        return None
    first = bad[0]
    at_fault = gather_from_active(group, not own_is_finite(first), "overflow", name)
    ranks = list(filter(at_fault.get, at_fault))
    cause = f"is not finite for {group.roster.name(ranks)}" if ranks else "overflowed when combined"
    others = f" ({len(bad) - 1} more parameters are affected)" if len(bad) > 1 else ""
    return Finding(f"the gradient of parameter {keys[first]!r} {cause}{others}", min(at_fault))


def is_finite(grad: Gradient | None) -> object:
    return grad is None or np.isfinite(values_of(grad)).all()
