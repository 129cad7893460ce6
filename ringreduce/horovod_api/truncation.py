"""Horovod's rule for integers: they keep their dtype, and each stage rounds toward zero."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ringreduce.core.ops import Average
from ringreduce.core.tensors.staging import Arithmetic, staging_terms

_Tensor = TypeVar("_Tensor", bound=Any)


def makes_fractions(how: Arithmetic) -> bool:
    """Would the core turn integers into float64 for this arithmetic?"""
    return how.scales or how.op is Average


class Truncation(Generic[_Tensor]):
    """Scales one call's tensors outside the core, which reduces `sent` by the op alone."""

    def __init__(
        self,
        tensors: Sequence[_Tensor],
        how: Arithmetic,
        scaled: Callable[[_Tensor, float, Any], _Tensor],
    ) -> None:
        """`scaled` multiplies a tensor by a factor, and casts it to a dtype."""
        self._postscale, self._scaled = how.postscale, scaled
        self.sent = [scaled(tensor, how.prescale, tensor.dtype) for tensor in tensors]
        self.terms = staging_terms([], how)  # These make the ranks still compare their scales.

    def restored(self, results: Sequence[_Tensor]) -> list[_Tensor]:
        pairs = zip(results, self.sent, strict=True)
        return [self._scaled(result, self._postscale, sent.dtype) for result, sent in pairs]
