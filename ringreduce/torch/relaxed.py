"""Relaxed updates for a torch optimizer. Gradients stay each rank's own, and go out in step()."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import OneCycleLR

from ringreduce.core.arrays import Array
from ringreduce.core.process_sets import group_of
from ringreduce.torch import bridge
from ringreduce.torch.compression import array_compressor
from ringreduce.torch.ledger import Ledger
from ringreduce.torch.slots import grads_of
from ringreduce.torch.stepping import Stepping
from ringreduce.training.relaxed.agent import Layout
from ringreduce.training.relaxed.member import Member
from ringreduce.training.relaxed.rule import Rule
from ringreduce.training.replicas import Fingerprint
from ringreduce.training.rows import Gradient, Rows
from ringreduce.training.window import Window


class TorchMember(Member):
    _HOW_TO_SCHEDULE = "Pass the scheduler to DistributedOptimizer and do not step it yourself"

    def __init__(self, ledger: Ledger, stepping: Stepping, rule: Rule) -> None:
        if any(map(is_lazy, ledger.slots.params)):
            raise ValueError(
                "with replicas_to_aggregate, every parameter needs its shape from the start. Run "
                "the model once before wrapping its optimizer."
            )
        self._ledger, self._stepping = ledger, stepping
        ledger.is_relaxed, ledger.syncs = True, False
        policy = stepping.policy
        policy.how = replace(policy.how, compression=array_compressor(ledger.options.compression))
        super().__init__(group_of(ledger.options.process_set), rule, ledger, policy)

    def take_window(self) -> Window:
        """The parameters' gradients, which are left where they are."""
        ledger = self._ledger
        samples = ledger.own_samples()
        grads = [None if samples == 0 else self._on_host(g) for g in grads_of(ledger.slots.params)]
        ledger.begin_window()
        ledger.samples.next = None
        return Window(tuple(grads), 1, None if samples is None else round(samples))

    def _on_host(self, grad: Tensor | None) -> Gradient | None:
        if grad is None:
            return None
        grad = grad.detach().cpu()
        if not grad.is_sparse:
            return _array(grad)
        if self._ledger.options.sparse_as_dense or grad.sparse_dim() != 1:
            return _array(grad.to_dense())
        return Rows(_array(grad._indices()[0]), _array(grad._values()), tuple(grad.shape))

    def _layout(self) -> Layout:
        return [
            (slot.name, tuple(slot.param.shape), bridge.numpy_dtype(slot.param.dtype))
            for slot in self._ledger.slots
        ]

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
        params = self._ledger.slots.params
        with bridge.stream_of(params):
            return Fingerprint.of(
                list(map(bridge.array_of, params)), self._stepping.learning_rate()
            )

    def _apply(self, grads: list[Gradient | None]) -> None:
        params = self._ledger.slots.params
        own = grads_of(params)
        try:
            for param, grad in zip(params, grads, strict=True):
                param.grad = None if grad is None else _gradient_for(param, grad)
            self._stepping.optimizer.step()
            if not _has_ended(self._stepping.scheduler):
                self._stepping.step_scheduler()
        finally:
            for param, own_grad in zip(params, own, strict=True):
                param.grad = own_grad


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float)


def _has_ended(scheduler: object) -> bool:
    """Gradients that were under way can take training past the last step that it allows."""
    return isinstance(scheduler, OneCycleLR) and scheduler.last_epoch + 1 >= scheduler.total_steps


def _array(tensor: Tensor) -> Array:
    return bridge.host_array_of(bridge.checked(tensor, "a gradient", in_place=False))


def _gradient_for(param: Tensor, grad: Gradient) -> Tensor:
    if isinstance(grad, Rows):
        indices, values = bridge.tensor_of(grad.indices)[None], bridge.tensor_of(grad.values)
        return torch.sparse_coo_tensor(
            indices, values, param.shape, device=param.device, check_invariants=False
        )
    if param.is_contiguous():
        return bridge.tensor_of(grad).to(param.device)
    # A fused optimizer needs it laid out as the parameter is.
    return torch.empty_like(param).copy_(bridge.tensor_of(grad))
