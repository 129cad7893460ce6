"""Divides a data set among the ranks."""

import array
import numbers
from collections import UserList, deque
from collections.abc import Iterable, Iterator, Mapping, MutableSequence
from typing import Any

import numpy as np

from ringreduce.core.checks import whole_number
from ringreduce.core.groups.world import place
from ringreduce.core.tensors.arrays import Array

# Their samples are in memory already, so nothing is saved by reading them late.
_IN_MEMORY = (list, tuple, range, deque, UserList, array.array, bytes, bytearray)


def shard(data: Any, *, shuffle: bool = False, epoch: int = 0, seed: int = 0) -> Any:
    """Return this rank's share of `data`. Over all ranks, each sample appears exactly once.

    An array gives its rows, a list or tuple a list, and an integer n gives indices below n. Any
    other data set gives a sequence that reads a sample each time that it is asked for one.
    Shares differ in length by at most 1. With `shuffle`, the order depends on `seed`, `epoch` and
    the length alone, so inputs and labels stay paired. No communication takes place.
    """
    roster = place()
    entropy = [whole_number(seed, "seed"), whole_number(epoch, "epoch")]
    is_count = isinstance(data, numbers.Integral)
    if is_count:
        length = whole_number(data, "the number of samples")
    elif isinstance(data, tuple) and data and all(getattr(part, "ndim", 0) for part in data):
        raise TypeError(
            "data is a tuple of arrays. Shard each on its own, with the same options, which keeps "
            "them paired; or pass a list, if each array is one sample."
        )
    elif _is_stream(data):
        raise TypeError(
            f"data must be something that can be indexed, not {type(data).__name__}. For a stream, "
            "give each rank its own files with shard(list_of_files), or use the data set's own "
            "shard method, or iterate over itertools.islice(data, rank(), None, size())."
        )
    elif hasattr(data, "__getitem__") and not isinstance(data, Mapping | str):
        length = len(data)
    else:
        raise TypeError(
            f"data must be an array, a sequence or a number of samples, not {type(data).__name__}"
        )

    if shuffle:
        indices = shuffled(length, entropy)[roster.rank :: roster.size]
    else:
        indices = np.arange(roster.rank, length, roster.size)

    if is_count:
        return indices
    if hasattr(data, "iloc"):  # pandas would take the indices for labels.
        return data.iloc[indices]
    if hasattr(data, "__dlpack__"):
        return data[indices]
    share = Share(data, indices)
    return list(share) if isinstance(data, _IN_MEMORY) else share


def shuffled(length: int, entropy: list[int]) -> Array:
    # RandomState's stream is frozen, so hosts with different NumPy versions agree.
    return np.random.RandomState(np.random.MT19937(entropy)).permutation(length)


def _is_stream(data: object) -> bool:
    """The iterable data sets of PyTorch and others inherit a `__getitem__` that only raises."""
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    kinds = {kind.__name__ for kind in type(data).__mro__}
    return "IterableDataset" in kinds or (hasattr(data, "__iter__") and not is_indexed)


class Share(MutableSequence[Any]):
    """Some samples of a data set. It has a list's methods, and changing it reads them all."""

    def __init__(self, data: Any, indices: Any) -> None:
        self._data, self._indices = data, indices

    def __len__(self) -> int:
        return len(self._data if self._indices is None else self._indices)

    def __getitem__(self, place: Any) -> Any:
        if self._indices is None:
            return self._data[place]
        if isinstance(place, slice):
            return Share(self._data, self._indices[place])
        return self._data[int(self._indices[place])]

    def __iter__(self) -> Iterator[Any]:
        """The inherited method would mistake the data set's IndexError for the end."""
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Share) and list(self) == list(other)

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    def copy(self) -> list[Any]:
        return list(self)

    def __setitem__(self, place: Any, value: Any) -> None:
        self._as_list()[place] = value

    def __delitem__(self, place: Any) -> None:
        del self._as_list()[place]

    def insert(self, index: int, value: Any) -> None:
        self._as_list().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._as_list().sort(**options)

    def _as_list(self) -> Any:
        if self._indices is not None:
            self._data, self._indices = list(self), None
        return self._data
