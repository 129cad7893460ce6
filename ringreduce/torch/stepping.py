"""Applies one step of the wrapped optimizer, with its closure, its loss scale and its scheduler."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import group_of
from ringreduce.core.ops import Adasum, Sum
from ringreduce.core.terms import Terms
from ringreduce.torch import bridge, internals
from ringreduce.torch.collectives import operations
from ringreduce.torch.collectives.operations import eager
from ringreduce.torch.shards import TorchShards
from ringreduce.training.adasum import combining_changes
from ringreduce.training.passes.stepper import BYPASSED, Scaler, Stepper


class _SkippedError(Exception):
    """Stops the wrapped optimizer from within its closure."""


class Stepping:
    _running = 0  # This counts our own calls of a wrapped `step` that are in progress.

    def __init__(self, stepper: Stepper, optimizer: Any, scheduler: Any) -> None:
        self._stepper, self.optimizer, self.scheduler = stepper, optimizer, scheduler
        self.shards: TorchShards | None = None
        if hasattr(optimizer, internals.STEP_HOOKS):
            hook = functools.partial(_notice_bypass, weakref.ref(stepper))
            weakref.finalize(stepper, optimizer.register_step_post_hook(hook).remove)

    def step(
        self,
        closure: Callable[[], Any] | None,
        options: dict[str, Any],
        scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> Any:
        """`scale` and `found_inf` come from GradScaler. torch.compile traces only the update."""
        try:
            if closure and self.shards:  # It must see the whole parameters.
                with torch.enable_grad():
                    loss = self._agreeing(closure)()
                self.update(**options)
            elif closure and self._stepper.how.op is Adasum:
                self._admit(None, None)
                loss = self.update(closure, **options)
            elif closure:
                loss = self.update(self._agreeing(closure), **options)
            else:
                self._admit(scale, found_inf)
                loss = self._update_scaled(options, scale, found_inf)
        except _SkippedError as skipped:
            self._end(is_applied=False)
            return skipped.args[0]
        self._end(is_applied=True)
        return loss

    def update(self, *closure: Any, **options: Any) -> Any:
        Stepping._running += 1
        try:
            if self.shards:
                return self.shards.step(**options)
            if self._stepper.how.op is Adasum and self._stepper.peers:
                return self._update_alone(
                    functools.partial(self.optimizer.step, *closure, **options)
                )
            return self.optimizer.step(*closure, **options)
        finally:
            Stepping._running -= 1

    @eager
    def _update_alone(self, update: Callable[[], Any]) -> Any:
        params, stepper = [p for p in self._params() if p.requires_grad], self._stepper
        with bridge.stream_of(params):
            arrays, group = (
                list(map(bridge.array_of, params)),
                group_of(stepper.settings.process_set),
            )
            with combining_changes(group, arrays, stepper.how):
                return update()

    def _params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    @eager
    def _end(self, is_applied: bool) -> None:
        self._stepper.global_step += is_applied
        self._stepper.stepped()
        if is_applied and self.scheduler is not None:
            self.scheduler.step()

    def learning_rate(self) -> float | list[float]:
        groups = self.optimizer.param_groups
        rates = [float(each["lr"]) for each in groups if each.get("lr") is not None]
        return rates[0] if len(rates) == 1 else rates

    @eager
    def _admit(self, scale: Tensor | None, found_inf: Tensor | None, loss: Any = None) -> None:
        scaler = None
        if found_inf is not None:
            # With Adasum no gradient leaves its rank, so the scales may differ.
            is_compared = scale is not None and self._stepper.how.op is not Adasum
            scaler = Scaler(float(scale) if is_compared else None, bool(found_inf))  # type: ignore[arg-type]
        if not self._stepper.admit(self.learning_rate(), scaler):
            raise _SkippedError(loss)

    def _update_scaled(
        self, options: dict[str, Any], scale: Tensor | None, found_inf: Tensor | None
    ) -> Any:
        optimizer = self.optimizer
        if scale is None:
            return self.update(**options)
        if getattr(optimizer, internals.HANDLES_SCALING, False):
            optimizer.grad_scale, optimizer.found_inf = scale, found_inf
            try:
                return self.update(**options)
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        self._stepper.unscale(1 / float(scale))
        for param in self._params() if self._stepper.how.op is Adasum else ():
            if param.grad is not None:
                param.grad.div_(float(scale))
        return self.update(**options)

    def _agreeing(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """An optimizer such as LBFGS branches on the loss, so all ranks need the same."""
        stepper, is_first = self._stepper, True
        samples = stepper.book.samples.announced

        @eager
        def begin() -> None:
            stepper.expect_change()
            if samples is not None:
                stepper.set_samples(samples)

        @eager
        def agree(loss: Any) -> Any:
            nonlocal is_first
            stepper.synchronize()
            if isinstance(loss, Tensor):
                loss = self._combined(loss.squeeze()).reshape(loss.shape)
            else:
                loss = internals.tree_map(self._combined, loss)
            if is_first:  # Only the first evaluation comes before the parameters change.
                is_first = False
                self._admit(None, None, loss)
            return loss

        def evaluate() -> Any:
            begin()
            return agree(closure())

        return evaluate

    def _combined(self, value: Any) -> Any:
        """A closure may return more than the loss. Only single floats are taken for losses."""
        is_tensor = isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
        stepper = self._stepper
        if not (is_tensor or isinstance(value, float)) or not (peers := stepper.peers):
            return value
        op = stepper.how.op
        own = value.detach() if is_tensor else torch.tensor(value, dtype=torch.float64)
        if stepper.share is not None:
            op, own = Sum, own * stepper.share if stepper.share else torch.zeros_like(own)
        terms = Terms("a closure's loss")
        total = operations.run(peers.group, Kind.ALLREDUCE, own, 0, None, op, terms)
        return total if is_tensor else total.item()


def _notice_bypass(stepper: "weakref.ref[Stepper]", *_: object) -> None:
    if not Stepping._running and (found := stepper()) and (peers := found.peers_if_running):
        found.notice_once(peers, 0, BYPASSED)
