"""A sparse gradient, held as some of its rows. Rows with the same index add up."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import beside


@dataclass(frozen=True)
class Rows:
    indices: Array  # int64
    values: Array
    shape: tuple[int, ...]  # the parameter's

    @classmethod
    def of(cls, grad: "Gradient") -> "Rows":
        if isinstance(grad, Rows):
            return grad
        return cls(beside(np.arange(len(grad), dtype=np.int64), grad), grad, grad.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def emptied(self) -> "Rows":
        return Rows(self.indices[:0], self.values[:0], self.shape)

    def astype(self, dtype: np.dtype[Any], copy: bool = True) -> "Rows":
        return replace(self, values=self.values.astype(dtype, copy=copy))


Gradient: TypeAlias = Array | Rows


def values_of(grad: Gradient) -> Array:
    return grad.values if isinstance(grad, Rows) else grad


def dense(grad: Gradient) -> Array:
    if not isinstance(grad, Rows):
        return grad
    result = np.zeros_like(grad.values, shape=grad.shape)
    np.add.at(result, grad.indices, grad.values)
    return result


def added(first: Gradient, second: Gradient) -> Gradient:
    """`first` may be overwritten."""
    if isinstance(first, Rows) and isinstance(second, Rows):
        indices = np.concatenate([first.indices, second.indices])
        return Rows(indices, np.concatenate([first.values, second.values]), first.shape)
    total = dense(first)
    total += dense(second)
    return total
