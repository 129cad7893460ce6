"""Relaxed updates for an optimizer over NumPy or CuPy arrays."""

from collections.abc import Callable
from typing import Any

from ringreduce.core.tensors.devices import beside
from ringreduce.training.averager import Averager
from ringreduce.training.checks.replicas import Fingerprint
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.rows import Gradient
from ringreduce.training.optimizer import Optimizer
from ringreduce.training.relaxed.agent import Layout
from ringreduce.training.relaxed.member import Member
from ringreduce.training.relaxed.rule import Rule


class ArrayMember(Member):
    _HOW_TO_SCHEDULE = "Make lr a function of the global step"

    def __init__(
        self, optimizer: Any, rate_of: Callable[[Any], object], averager: Averager, rule: Rule
    ) -> None:
        self._optimizer, self._rate_of = optimizer, rate_of
        super().__init__(averager.group, rule, averager.counter, averager.policy)

    def _layout(self) -> Layout:
        params = Parameters(self._optimizer.params)
        return [(k, a.shape, a.dtype) for k, a in zip(params.keys, params.arrays, strict=True)]

    def _options(self) -> dict[str, object]:
        if isinstance(self._optimizer, Optimizer):
            return self._optimizer._options()
        return {"lr": self._rate_of(self._optimizer)}

    def _fingerprint(self) -> Fingerprint:
        try:
            rate = self._rate_of(self._optimizer)
        except Exception:  # A schedule may be undefined at the step where training has ended.
            rate = None
        return Fingerprint.of(Parameters(self._optimizer.params).arrays, rate)

    def _apply(self, grads: list[Gradient | None]) -> None:
        params = Parameters(self._optimizer.params)
        pairs = zip(grads, params.arrays, strict=True)
        placed = [None if grad is None else beside(grad, param) for grad, param in pairs]
        self._optimizer.step(params.pack(placed))
        params.give_back()
