"""Makes plain arrays for the engine out of a call's tensors, and results out of what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringreduce import _native
from ringreduce.core.checks import finite
from ringreduce.core.ops import Average, ReduceOp, checked_op
from ringreduce.core.tensors.arrays import (
    Array,
    address_of,
    converted,
    like,
    native_order,
    overlapping,
    view_of,
    working_dtype,
)
from ringreduce.core.tensors.compression import (
    Compression,
    Compressor,
    cast_dtype,
    checked_compressor,
    dtype_named,
    is_cast,
)
from ringreduce.core.terms import Terms

# The default scale is recognised by identity, which saves checking it on every call.
ONE = 1.0
# From this many elements, the engine converts float32 to 16 bits. It cannot do so for data that is
# small enough to travel with an announcement, so this must stay far above that.
_WORTH_NARROWING = 1 << 16


@dataclass(frozen=True)
class Arithmetic:
    """A reduction: prescale, compress, combine by `op`, decompress, postscale."""

    op: ReduceOp
    compression: Compressor = Compression.none
    prescale: float = ONE
    postscale: float = ONE

    def checked(self) -> "Arithmetic":
        unscaled = self.prescale is ONE and self.postscale is ONE
        if unscaled and type(self.op) is ReduceOp and is_cast(self.compression):
            return self
        return Arithmetic(
            checked_op(self.op),
            checked_compressor(self.compression),
            finite(self.prescale, "prescale_factor"),
            finite(self.postscale, "postscale_factor"),
        )

    @property
    def scales(self) -> bool:
        return self.prescale != 1 or self.postscale != 1

    @property
    def simplest(self) -> "Arithmetic | ReduceOp":
        """Return the op alone if there is nothing else to do, since that skips staging."""
        return self if self.scales or self.compression is not Compression.none else self.op

    def result_dtype(self, dtype: np.dtype[Any], what: str, in_place: bool) -> np.dtype[Any]:
        if dtype.kind in "iu" and (self.op is Average or self.scales):
            if in_place:
                raise TypeError(
                    f"{what} has dtype {dtype}, which cannot hold an average or a scaled result. "
                    "Pass op=ringreduce.Sum with no scale, or use the form without the underscore, "
                    "which returns float64."
                )
            return np.dtype(np.float64)
        if not _native.can_reduce(dtype, self.op):
            usable = " and ".join(op.name for op in ReduceOp if _native.can_reduce(dtype, op))
            raise TypeError(
                f"{what} has dtype {dtype}, which takes only the ops {usable}, not {self.op.name}. "
                "Pass one of those, or convert it with astype."
            )
        if dtype.kind == "b" and self.scales:
            raise TypeError(f"{what} has dtype bool, which cannot be scaled. Convert it first.")
        return dtype


class _Part:
    """One tensor. It is copied only if it has to be."""

    def __init__(
        self, tensor: Any, what: str, in_place: bool, arithmetic: Arithmetic | None, narrowed: bool
    ) -> None:
        """With `narrowed`, float32 is left for the engine to compress."""
        self.tensor = tensor
        self.view = view_of(tensor, what, in_place)
        self.own_dtype = self._result_dtype = native_order(self.view.dtype)
        self._arithmetic = arithmetic
        if arithmetic is None:
            self.array = converted(self.view, self.own_dtype)
            return
        dtype = self._result_dtype = arithmetic.result_dtype(self.own_dtype, what, in_place)
        array = converted(self.view, working_dtype(dtype) if arithmetic.scales else dtype)
        if narrowed and array.dtype == np.float32:
            arithmetic = self._arithmetic = replace(arithmetic, compression=Compression.none)
        compressed, self._context = arithmetic.compression.compress(
            _scaled(array, arithmetic.prescale)
        )
        sent = view_of(compressed, f"{what}, once compressed,", in_place)
        self.array = converted(sent, native_order(sent.dtype))
        if not _native.can_reduce(self.array.dtype, arithmetic.op):
            raise TypeError(f"{what} was compressed to {sent.dtype}, which this op does not take")

    def restored(self, result: Array) -> Array:
        if self._arithmetic is None:
            return result
        result = self._arithmetic.compression.decompress(result, self._context)
        return converted(_scaled(result, self._arithmetic.postscale), self._result_dtype)


def _scaled(array: Array, factor: float) -> Array:
    if factor == 1:
        return array
    with np.errstate(all="ignore"):
        product: Array = array * factor
    return np.asarray(product) if isinstance(product, np.generic) else product


def label_of(index: int, grouped: bool) -> str:
    """How an error names one of a call's tensors."""
    return f"tensor {index}" if grouped else "the tensor"


def listed(tensors: Any, grouped: bool) -> Sequence[Any]:
    if not grouped:
        return [tensors]
    if not isinstance(tensors, Sequence):
        raise TypeError(f"tensors must be a list of arrays, not {type(tensors).__name__}")
    return tensors


def staging_terms(dtypes: Sequence[tuple[object, object]], how: Arithmetic | None) -> Terms:
    """The engine sees only converted and scaled arrays, so ranks compare the rest by these terms.

    `dtypes` has each tensor's own dtype, and the one in which it is sent.
    """
    changed: dict[object, list[int]] = {}
    for index, (own, sent) in enumerate(dtypes):
        if own != sent:
            changed.setdefault(own, []).append(index)
    conversions = "; ".join(
        f"converted from {dtype}" + ("" if len(indices) == len(dtypes) else f": tensors {indices}")
        for dtype, indices in changed.items()
    )
    scales = f"prescale {how.prescale}, postscale {how.postscale}" if how and how.scales else ""
    return Terms(conversions=conversions, scales=scales)


def _narrowing(tensors: Sequence[Any], how: Arithmetic) -> str | None:
    dtype = cast_dtype(how.compression, np.dtype(np.float32))
    if not dtype or sum(t.size for t in tensors if isinstance(t, np.ndarray)) < _WORTH_NARROWING:
        return None
    return dtype


class Staged:
    def __init__(
        self,
        tensors: Any,
        *,
        grouped: bool,
        in_place: bool,
        arithmetic: Arithmetic | None = None,
        may_narrow: bool = False,
    ) -> None:
        """With `may_narrow`, `float32_as` may name a type that the engine is to convert to."""
        tensors = listed(tensors, grouped)
        self.float32_as = _narrowing(tensors, arithmetic) if may_narrow and arithmetic else None
        self._grouped = grouped
        self._in_place = in_place
        self._parts = [
            _Part(tensor, label_of(index, grouped), in_place, arithmetic, bool(self.float32_as))
            for index, tensor in enumerate(tensors)
        ]
        self.arrays = [part.array for part in self._parts]
        if in_place:  # Copy tensors that overlap, or the ring would read its own results.
            sizes = [array.nbytes for array in self.arrays]
            for index in overlapping(list(map(address_of, self.arrays)), sizes):
                self.arrays[index] = self.arrays[index].copy()
        sent = {np.dtype(np.float32): dtype_named(self.float32_as)} if self.float32_as else {}
        dtypes = [(p.own_dtype, sent.get(p.array.dtype, p.array.dtype)) for p in self._parts]
        self.terms = staging_terms(dtypes, arithmetic)

    def deliver(self, arrays: list[Array]) -> Any:
        """Give the results back in the form that the tensors came in."""
        results = [part.restored(array) for part, array in zip(self._parts, arrays, strict=True)]
        delivered = []
        for part, result in zip(self._parts, results, strict=True):
            if self._in_place and result is not part.view:
                part.view[...] = result
            delivered.append(part.tensor if self._in_place else like(part.tensor, result))
        return delivered if self._grouped else delivered[0]
