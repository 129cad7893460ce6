"""The gradients that one rank has gathered since the last update."""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from ringreduce.core.arrays import Array, working_dtype
from ringreduce.training.parameters import Parameters


@dataclass(frozen=True)
class Window:
    """Never changed, so a step that fails leaves the one before it intact.

    `grads` are sums over the passes or, if those gave `samples`, means over the samples.
    """

    grads: tuple[Array | None, ...] = ()
    passes: int = 0
    samples: int | None = None
    keys: list[object] | None = None

    def check_parameters(self, params: Parameters) -> None:
        if self.passes and self.keys != params.keys:
            raise ValueError(
                "parameters were added or removed while gradients were accumulating. Call flush() "
                "before changing them."
            )

    def plus(
        self, params: Parameters, grads: list[Array | None], samples: int | None, *, kept: bool
    ) -> "Window":
        """Add a pass. Unless it is to be `kept`, the result may refer to the caller's arrays."""
        self.check_parameters(params)
        if self.passes and (samples is None) != (self.samples is None):
            raise ValueError("pass samples to every step() of an update, or to none")
        if samples == 0:  # the mean over an empty batch is usually NaN
            grads = [None] * len(grads)
        if not self.passes and not kept:
            return Window(tuple(grads), 1, samples, params.keys)

        old_weight = new_weight = 1.0
        total = None if samples is None else samples + (self.samples or 0)
        if samples and total:
            old_weight, new_weight = (total - samples) / total, samples / total
        with np.errstate(all="ignore"):
            blended = tuple(
                _blend(old, old_weight, new, new_weight)
                for old, new in zip_longest(self.grads, grads)
            )
        return Window(blended, self.passes + 1, total, params.keys)


def scaled(grad: Array, weight: float) -> Array:
    """A new array, in at least 32 bits."""
    result = grad.astype(working_dtype(grad.dtype), order="C")
    if weight != 1:
        result *= weight
    return result


def _blend(
    old: Array | None, old_weight: float, new: Array | None, new_weight: float
) -> Array | None:
    if new is None:
        return old if old is None or old_weight == 1 else scaled(old, old_weight)
    result = scaled(new, new_weight)
    if old is not None:
        result += old if old_weight == 1 else old * old_weight
    return result
