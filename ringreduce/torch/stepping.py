"""Decides, the same on every rank, whether a step is applied, and applies it."""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ringreduce.core.calls import Kind
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.process_sets import group_of
from ringreduce.torch import bridge, operations, rounds
from ringreduce.torch.ledger import Ledger
from ringreduce.torch.slots import is_finite, values_of
from ringreduce.training.findings import Finding
from ringreduce.training.nonfinite import explain_nonfinite
from ringreduce.training.parameters import Parameters
from ringreduce.training.updates import UpdatePolicy


class _Report(NamedTuple):
    check_replicas: bool
    scale: float | None  # GradScaler's, if it has left the unscaling to us
    overflow: bool


class _SkippedError(Exception):
    """Stops the wrapped optimizer from within its closure."""


class Stepping:
    def __init__(self, ledger: Ledger, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        self._ledger, self.optimizer, self.scheduler = ledger, optimizer, scheduler
        self.policy = UpdatePolicy(ledger.options.how, ledger.options.skip_nonfinite)

    def _group(self) -> Group | None:
        """None outside the process set."""
        process_set = self._ledger.options.process_set
        return None if process_set.included() is False else group_of(process_set)

    def synchronize(self) -> None:
        if group := self._group():
            rounds.settle(self._ledger, group)

    def step(
        self,
        closure: Callable[[], Any] | None,
        options: dict[str, Any],
        scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> Any:
        """`scale` and `found_inf` come from GradScaler."""
        loss: Any
        try:
            if closure:
                loss = self.optimizer.step(self._agreeing(closure), **options)
            else:
                self._decide(scale, found_inf)
                loss = self._step_scaled(options, scale, found_inf)
            self._ledger.global_step += 1
            self.step_scheduler()
        except _SkippedError as skipped:
            loss = skipped.args[0] if skipped.args else None
        self._ledger.after_step()
        return loss

    def step_scheduler(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def learning_rate(self) -> float | list[float]:
        groups = self.optimizer.param_groups
        rates = [float(each["lr"]) for each in groups if each.get("lr") is not None]
        return rates[0] if len(rates) == 1 else rates

    def _step_scaled(
        self, options: dict[str, Any], scale: Tensor | None, found_inf: Tensor | None
    ) -> Any:
        optimizer: Any = self.optimizer
        if scale is None:
            return optimizer.step(**options)
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.grad_scale, optimizer.found_inf = scale, found_inf
            try:
                return optimizer.step(**options)
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        grads = [slot.param.grad for slot in self._ledger.slots if slot.param.grad is not None]
        inverse = 1 / float(scale)
        with torch.no_grad():
            torch._foreach_mul_(list(map(values_of, grads)), inverse)
        return optimizer.step(**options)

    def _agreeing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer such as LBFGS branches on the loss, so all ranks need the same."""
        ledger, samples, first = self._ledger, self._ledger.samples.next, True

        def evaluate() -> Any:
            nonlocal first
            ledger.samples.next = samples
            loss = closure()
            self.synchronize()
            if (group := self._group()) and isinstance(loss, Tensor):
                loss = self._combined(group, loss.squeeze()).reshape(loss.shape)
            elif group:
                loss = tree_map(functools.partial(self._combined, group), loss)
            if first:  # later, the parameters have been changed
                first = False
                self._decide(None, None, loss)
            return loss

        return evaluate

    def _combined(self, group: Group, value: Any) -> Any:
        """A closure may return more than the loss. Only single floats are taken for losses."""
        is_tensor = isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
        if not is_tensor and not isinstance(value, float):
            return value
        op, weight = self._ledger.share
        own = value.detach() if is_tensor else torch.tensor(value, dtype=torch.float64)
        own = own * weight if weight else torch.zeros_like(own)
        total = operations.run(group, Kind.ALLREDUCE, own, 0, None, op, "a closure's loss")
        return total if is_tensor else total.item()

    def _decide(self, scale: Tensor | None, found_inf: Tensor | None, loss: Any = None) -> None:
        """Reduce what is left, and raise _SkippedError if there is to be no update."""
        ledger, policy, group = self._ledger, self.policy, self._group()
        overflow = found_inf is not None and bool(found_inf)
        if group is None:
            if overflow:
                policy.skipped_steps += 1
                raise _SkippedError(loss)
            return

        due = policy.may_check(group) and policy.schedule.is_due
        own = _Report(due, None if scale is None else float(scale), overflow)
        reports = {rank: each for rank, each in rounds.settle(ledger, group, own).items() if each}
        if len({report.scale for report in reports.values()}) > 1:
            raise MismatchError(
                "Mismatched loss scales. If a step follows passes that were not reduced, call "
                "optimizer.synchronize() before the scaler sees them. Pass the scaler to join()."
            )
        if any(report.check_replicas for report in reports.values()):
            self._check_replicas(group)
            policy.schedule.checked()
        overflow = any(report.overflow for report in reports.values())
        if (overflow or ledger.options.skip_nonfinite) and (fault := self._fault(group, reports)):
            # A scaler overflows now and then on purpose.
            level = logging.WARNING if found_inf is None else logging.INFO
            policy.skip(group, ledger.global_step, fault, level)
            raise _SkippedError(loss)
        policy.accept()

    def _check_replicas(self, group: Group) -> None:
        made = [slot for slot in self._ledger.slots if not torch.nn.parameter.is_lazy(slot.param)]
        with bridge.stream_of([slot.param for slot in made]):
            params = Parameters({slot.name: bridge.array_of(slot.param) for slot in made})
            self.policy.check_replicas(
                group, params, self._ledger.global_step, self.learning_rate()
            )

    def _fault(self, group: Group, reports: dict[int, _Report]) -> Finding | None:
        ledger = self._ledger
        slots = [slot for slot in ledger.slots if slot.param.grad is not None]
        names, finite = [s.name for s in slots], [is_finite(s.param.grad) for s in slots]  # type: ignore[arg-type]
        if ledger.options.skip_nonfinite:
            fault = explain_nonfinite(
                group, names, finite, lambda index: all(ledger.finite.get(slots[index].bit, []))
            )
            if fault or not any(report.overflow for report in reports.values()):
                return fault
        bad = next((name for name, answer in zip(names, finite, strict=True) if not answer), None)
        what = "a gradient" if bad is None else f"the gradient of parameter {bad!r}"
        return Finding(f"{what} overflowed under the loss scale", min(reports))
