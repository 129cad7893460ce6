"""Relaxed updates for a torch optimizer. Gradients stay each rank's own, and go out in step()."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import OneCycleLR

from ringreduce.core.groups.process_sets import group_of
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import is_cast
from ringreduce.torch import bridge
from ringreduce.torch.gradients.hooks import Hooks
from ringreduce.torch.stepping import Stepping
from ringreduce.training.checks.replicas import Fingerprint
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.gradients.window import Window
from ringreduce.training.relaxed.agent import Layout
from ringreduce.training.relaxed.member import Member
from ringreduce.training.relaxed.rule import Rule


class TorchMember(Member):
    _HOW_TO_SCHEDULE = "Pass the scheduler to DistributedOptimizer and do not step it yourself"

    def __init__(self, hooks: Hooks, stepping: Stepping, rule: Rule) -> None:
        if any(map(is_lazy, hooks.params)):
            raise ValueError(
                "with replicas_to_aggregate, every parameter needs its shape from the start. Run "
                "the model once before wrapping its optimizer."
            )
        self._hooks, self._stepping, stepper = hooks, stepping, hooks.stepper
        stepper.is_relaxed, stepper.book.syncs = True, False
        how = stepper.policy.how
        if not is_cast(how.compression):  # The agent works on the host, wherever the model is.
            on_host = replace(how.compression, array_of=bridge.host_array_of)  # type: ignore[type-var]
            stepper.policy.how = replace(how, compression=on_host)
        super().__init__(group_of(stepper.settings.process_set), rule, stepper, stepper.policy)

    def take_window(self) -> Window:
        """Return the parameters' gradients as a window, without clearing them."""
        samples = self._hooks.stepper.take_samples()
        grads = [None if samples == 0 else self._on_host(p.grad) for p in self._hooks.params]
        return Window(tuple(grads), 1, samples)

    def _on_host(self, grad: Tensor | None) -> Gradient | None:
        if grad is None:
            return None
        grad = grad.detach().cpu()
        if not grad.is_sparse:
            return _array(grad)
        if self._hooks.stepper.sparse_as_dense or grad.sparse_dim() != 1:
            return _array(grad.to_dense())
        grad = grad.coalesce()
        return Rows(_array(grad.indices()[0]), _array(grad.values()), tuple(grad.shape))

    def _layout(self) -> Layout:
        names = (each.name for each in self._hooks.gradients.describe(-1).values())
        pairs = zip(names, self._hooks.params, strict=True)
        return [(name, tuple(p.shape), bridge.numpy_dtype(p.dtype)) for name, p in pairs]

    def _options(self) -> dict[str, object]:
        return {
            f"{name} of parameter group {index}": float(value)
            if isinstance(value, Tensor)
            else value
            for index, group in enumerate(self._stepping.optimizer.param_groups)
            for name, value in group.items()
            if name == "lr" or _is_plain(value)
        }

    def _fingerprint(self) -> Fingerprint:
        params = self._hooks.params
        with bridge.stream_of(params):
            arrays = list(map(bridge.array_of, params))
            return Fingerprint.of(arrays, self._stepping.learning_rate())

    def _apply(self, grads: list[Gradient | None]) -> None:
        params = self._hooks.params
        own = [param.grad for param in params]
        try:
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if grad is None else _gradient_for(param, grad)
            self._stepping.update()
            if (scheduler := self._stepping.scheduler) is not None and not _has_ended(scheduler):
                scheduler.step()
        finally:
            for param, own_grad in zip(params, own, strict=True):
                param.grad = own_grad


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float)


def _has_ended(scheduler: object) -> bool:
    """Gradients in flight can take training past OneCycleLR's last step, where it would raise."""
    return isinstance(scheduler, OneCycleLR) and scheduler.last_epoch + 1 >= scheduler.total_steps


def _array(tensor: Tensor) -> Array:
    return bridge.host_array_of(bridge.checked(tensor, "a gradient", in_place=False))


def _gradient_for(param: Tensor, grad: Gradient) -> Tensor:
    if isinstance(grad, Rows):
        return bridge.sparse_tensor_of(grad, param, 1)
    if param.is_contiguous():
        return bridge.tensor_of(grad).to(param.device)
    # A fused optimizer needs it laid out as the parameter is.
    return torch.empty_like(param).copy_(bridge.tensor_of(grad))
