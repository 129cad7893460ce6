"""Divides a data set among the ranks."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ringreduce.core.checks import whole_number
from ringreduce.core.world import world


def shard(data: Any, *, shuffle: bool = False, epoch: int = 0, seed: int = 0) -> Any:
    """Return this rank's share of `data`. Over all ranks, each sample appears exactly once.

    An array gives its rows, any other sequence a list, and an integer n gives indices below n.
    Shares differ in length by at most 1. With `shuffle`, the order depends on `seed`, `epoch` and
    the length alone, so inputs and labels stay paired. No communication takes place.
    """
    roster = world().roster
    entropy = [whole_number(seed, "seed"), whole_number(epoch, "epoch")]
    is_count = isinstance(data, numbers.Integral)
    if is_count:
        length = whole_number(data, "the number of samples")
    elif isinstance(data, tuple) and data and all(getattr(part, "ndim", 0) for part in data):
        raise TypeError(
            "data is a tuple of arrays. Shard each on its own, with the same options, which keeps "
            "them paired; or pass a list, if each array is one sample."
        )
    elif hasattr(data, "__getitem__") and not isinstance(data, Mapping | str):
        length = len(data)
    else:
        raise TypeError(
            f"data must be an array, a sequence or a number of samples, not {type(data).__name__}"
        )

    if shuffle:
        # RandomState's stream is frozen, so hosts with different NumPy versions agree.
        order = np.random.RandomState(np.random.MT19937(entropy)).permutation(length)
        indices = order[roster.rank :: roster.size]
    else:
        indices = np.arange(roster.rank, length, roster.size)

    if is_count:
        return indices
    if hasattr(data, "iloc"):  # pandas would take the indices for labels
        return data.iloc[indices]
    if hasattr(data, "__dlpack__"):
        return data[indices]
    return [data[index] for index in indices.tolist()]
