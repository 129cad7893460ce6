"""Optimizers for a dict or a list of arrays, which they update in place.

`lr` is a number, or a function of the global step: the number of updates applied so far.
"""

from typing import Any

import numpy as np

from ringreduce.core.checks import non_negative
from ringreduce.core.tensors.arrays import Array
from ringreduce.training.gradients.parameters import Arrays
from ringreduce.training.optimizer import LearningRate, Optimizer, Slots

__all__ = ["SGD", "Adam"]


class SGD(Optimizer):
    """Stochastic gradient descent: v = momentum * v + g, then w -= lr * v."""

    _KIND = "SGD"
    _OPTIONS = ("momentum",)
    _SLOTS = frozenset({"velocity"})

    def __init__(
        self, params: Arrays, lr: LearningRate, *, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        self.momentum = momentum
        super().__init__(params, lr, weight_decay)

    def _check_options(self) -> None:
        super()._check_options()
        non_negative(self.momentum, "momentum", below=1)

    def _direction(self, grad: Array, slots: Slots) -> Any:
        if not self.momentum:
            return grad
        if not slots:
            slots["velocity"] = np.zeros_like(grad)
        slots["velocity"] *= float(self.momentum)
        slots["velocity"] += grad
        return slots["velocity"]


class Adam(Optimizer):
    """Adam, with bias correction. `weight_decay` is added to the gradient, not decoupled."""

    _KIND = "Adam"
    _OPTIONS = ("betas", "eps")
    _SLOTS = frozenset({"updates", "mean", "mean_square"})

    def __init__(
        self,
        params: Arrays,
        lr: LearningRate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        self.betas = betas
        self.eps = eps
        super().__init__(params, lr, weight_decay)

    def _check_options(self) -> None:
        super()._check_options()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        for beta in self.betas:
            non_negative(beta, "each of betas", below=1)
        non_negative(self.eps, "eps")

    def _direction(self, grad: Array, slots: Slots) -> Any:
        first, second = map(float, self.betas)
        square = abs(grad) ** 2
        if not slots:
            slots.update(updates=0, mean=np.zeros_like(grad), mean_square=np.zeros_like(square))
        # Each parameter has its own count, since one with no gradient is not updated.
        slots["updates"] += 1
        slots["mean"] *= first
        slots["mean"] += (1 - first) * grad
        slots["mean_square"] *= second
        slots["mean_square"] += (1 - second) * square
        mean = slots["mean"] / (1 - first ** slots["updates"])
        mean_square = slots["mean_square"] / (1 - second ** slots["updates"])
        return mean / (np.sqrt(mean_square) + float(self.eps))
