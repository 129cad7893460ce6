"""With Adasum, each rank updates by its own gradients, and the ranks then combine the changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ringreduce.core.collectives.submit import IN_PLACE, submit_by_device
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Adasum
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import Terms


@contextmanager
def combining_changes(group: Group, params: list[Array], how: Arithmetic) -> Iterator[None]:
    """Collective. If it raises, the parameters are as they were."""
    before = [param.copy() for param in params]
    changes: list[Array | int] = [0] * len(params)
    try:
        yield
        own = list(map(_change_of, params, before))
        how, terms = replace(how, op=Adasum), Terms("the changes of the parameters")
        changes = submit_by_device(group, Kind.ALLREDUCE, own, IN_PLACE, how.simplest, terms)
    finally:
        for param, old, change in zip(params, before, changes, strict=True):
            old += change
            param[...] = old


def _change_of(param: Array, old: Array) -> Array:
    """An infinite element that stays as it is, as in a mask, must not make all others NaN."""
    new, flat = param.reshape(-1), old.reshape(-1)
    with np.errstate(invalid="ignore"):
        change: Array = np.where(new == flat, np.zeros_like(flat), new - flat)
    return change.reshape(old.shape)


def refuse_with_adasum(op: object, **options: object) -> None:
    if op == Adasum and (used := [name for name, value in options.items() if value]):
        raise ValueError(
            f"{used[0]} does not work with op=Adasum, under which each rank's optimizer follows "
            "its own gradients. Leave out one of them."
        )
