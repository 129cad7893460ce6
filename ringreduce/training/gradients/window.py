"""A *window* holds the gradients that one rank has accumulated since the last update."""

from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from ringreduce.core.tensors.arrays import working_dtype
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.rows import Gradient, Rows, added, values_of


@dataclass(frozen=True)
class Window:
    """It is immutable, so a step that fails leaves the earlier window intact.

    `grads` are sums over the passes or, if those gave `samples`, means over the samples.
    """

    grads: tuple[Gradient | None, ...] = ()
    passes: int = 0
    samples: int | None = None
    keys: list[object] | None = None
    averaged: bool = False  # Every pass has been averaged over the ranks already.

    def check_parameters(self, params: Parameters) -> None:
        if self.passes and self.keys != params.keys:
            raise ValueError(
                "parameters were added or removed while gradients were accumulating. Call flush() "
                "before changing them."
            )

    def plus(
        self,
        params: Parameters,
        grads: list[Gradient | None],
        samples: int | None,
        *,
        kept: bool,
        averaged: bool = False,
    ) -> "Window":
        """Add a pass. Unless it is to be `kept`, the result may refer to the caller's arrays."""
        self.check_parameters(params)
        if self.passes and (samples is None) != (self.samples is None):
            raise ValueError("pass samples to every step() of an update, or to none")
        if samples == 0:  # The mean over an empty batch is usually NaN.
            grads = [None] * len(grads)
        if not self.passes and not kept:
            return Window(tuple(grads), 1, samples, params.keys, averaged)

        old_weight = new_weight = 1.0
        total = None if samples is None else samples + (self.samples or 0)
        if samples and total:
            old_weight, new_weight = (total - samples) / total, samples / total
        with np.errstate(all="ignore"):
            blended = tuple(
                _blend(old, old_weight, new, new_weight)
                for old, new in zip_longest(self.grads, grads)
            )
        averaged &= self.averaged or not self.passes
        return Window(blended, self.passes + 1, total, params.keys, averaged)

    def mean(self) -> "Window":
        if self.passes < 2 or self.samples is not None:
            return self
        share = 1 / self.passes
        return replace(self, grads=tuple(_blend(grad, share, None, 0) for grad in self.grads))


def scaled(grad: Gradient, weight: float) -> Gradient:
    """Return the product as a new gradient of at least 32 bits."""
    values = values_of(grad).astype(working_dtype(grad.dtype), order="C")
    if weight != 1:
        values *= weight
    return Rows(grad.indices.copy(), values, grad.shape) if isinstance(grad, Rows) else values


def _blend(
    old: Gradient | None, old_weight: float, new: Gradient | None, new_weight: float
) -> Gradient | None:
    if old is not None and old_weight != 1:
        old = scaled(old, old_weight)
    if new is None:
        return old
    return scaled(new, new_weight) if old is None else added(scaled(new, new_weight), old)
