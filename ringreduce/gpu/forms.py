"""A *form* is all of a GPU call but its addresses. Training repeats a few, so they are cached."""

import functools
import math
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from ringreduce.core.collectives.submit import GROUPED, IN_PLACE
from ringreduce.core.groups.calls import Call, Kind
from ringreduce.core.ops import ReduceOp, Sum
from ringreduce.core.tensors.arrays import sendable, working_dtype
from ringreduce.core.tensors.compression import cast_dtype
from ringreduce.core.tensors.staging import Arithmetic, label_of, staging_terms
from ringreduce.core.terms import NO_TERMS, Terms

_FORMS_KEPT = 4096


class Item(NamedTuple):
    """One tensor. Dtypes are names, since NumPy may not know bfloat16."""

    shape: tuple[int, ...]
    sent: str  # The ranks compare this dtype, so it is the only one that a joined rank knows.
    source: str | None = None  # It is None if this rank has joined, and so has no tensor.
    result: str | None = None

    @property
    def length(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)  # Hashing by identity is quick.
class Form:
    kind: Kind
    items: tuple[Item, ...]
    op: ReduceOp = Sum
    root: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    terms: Terms = NO_TERMS
    contiguous: bool = True  # It must be, to run. Caching this saves asking each array.

    @functools.cached_property
    def signature(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(item.sent, item.shape) for item in self.items]

    @functools.cached_property
    def sizes(self) -> list[int]:
        """Return the size of each input in bytes."""
        return [item.length * itemsize(item.source or item.sent) for item in self.items]

    @functools.cached_property
    def size(self) -> int:
        return sum(self.sizes)


def itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


@functools.lru_cache(_FORMS_KEPT)
def form_of(
    kind: Kind,
    tensors: tuple[tuple[np.dtype[Any], tuple[int, ...], tuple[int, ...]], ...],
    fields: tuple[Any, ...] | None,
    root: int,
    mode: int,
) -> Form:
    """`tensors` has each one's dtype, shape and strides, and `fields` are those of a reduction's
    Arithmetic. Any compression must be built in."""
    arithmetic = Arithmetic(*fields) if fields else None
    grouped, in_place = bool(mode & GROUPED), bool(mode & IN_PLACE)
    items = []
    for index, (dtype, shape, _) in enumerate(tensors):
        what = label_of(index, grouped)
        sendable(dtype, what)
        result, sent = dtype, dtype.name
        if arithmetic:
            result = arithmetic.result_dtype(dtype, what, in_place)
            working = working_dtype(result) if arithmetic.scales else result
            sent = cast_dtype(arithmetic.compression, working) or working.name
        items.append(Item(shape, sent, dtype.name, result.name))
    terms = staging_terms([(str(i.source), i.sent) for i in items], arithmetic)
    how, contiguous = arithmetic or Arithmetic(Sum), all(starmap(_is_contiguous, tensors))
    return Form(kind, tuple(items), how.op, root, how.prescale, how.postscale, terms, contiguous)


def _is_contiguous(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return 0 in shape or all(
        extent == 1 or strides[axis] == dtype.itemsize * math.prod(shape[axis + 1 :])
        for axis, extent in enumerate(shape)
    )


@functools.lru_cache(_FORMS_KEPT)
def stand_in_form(call: Call) -> Form:
    """Return the form with which a rank that has joined takes part in the others' call."""
    no_rows = (0,) if call.kind == Kind.ALLGATHER else ()
    items = tuple(Item(no_rows + shape, dtype) for dtype, shape in call.tensors)
    return Form(Kind(call.kind), items, ReduceOp(call.op), call.root)
