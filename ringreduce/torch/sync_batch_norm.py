"""Batch normalisation over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ringreduce.core.collectives.submit import IN_PLACE
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.world import size, world
from ringreduce.core.ops import Sum
from ringreduce.core.terms import Terms
from ringreduce.torch import internals
from ringreduce.torch.collectives import operations
from ringreduce.torch.collectives.operations import eager


class SyncBatchNorm(internals.BatchNorm):
    """Takes the place of BatchNorm1d, 2d and 3d. In training it uses the statistics of the joined
    batch, whatever each rank's share. Every rank that has not joined must run it.

    Its backward pass weighs all ranks' losses equally, so with unequal `set_samples` the gradient
    is only close to one process's. It has no second derivative.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")

    def forward(self, input: Tensor) -> Tensor:
        return self._synchronized(input) if self.training and size() > 1 else super().forward(input)

    @eager
    def _synchronized(self, input: Tensor) -> Tensor:
        with world().refusing(Kind.ALLREDUCE):
            self._check_input_dim(input)
        count, mean, variance = _statistics(input.detach())
        if self.track_running_stats and self.running_mean is not None:
            assert self.running_var is not None
            assert self.num_batches_tracked is not None
            self.num_batches_tracked += 1
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1).clamp(min=1)
            self.running_mean.lerp_(mean.to(self.running_mean.dtype), share)
            self.running_var.lerp_(unbiased.to(self.running_var.dtype), share)
        dtype = torch.promote_types(input.dtype, torch.float32)
        moments = (each.to(dtype) for each in (count, mean, (variance + self.eps).rsqrt()))
        output: Tensor = _Normalize.apply(input, self.weight, self.bias, *moments)  # type: ignore[no-untyped-call]
        return output


def _other_axes(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _summed(tensor: Tensor, purpose: str) -> Tensor:
    terms = Terms(f"SyncBatchNorm {purpose}")
    operations.run(world(), Kind.ALLREDUCE, tensor, IN_PLACE, None, Sum, terms)
    return tensor


def _statistics(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Ranks send sums, since a joined rank adds zeros. They use float64 to limit cancellation."""
    sums = torch.zeros(3, input.shape[1], dtype=torch.float64, device=input.device)
    if count := input.numel() // input.shape[1]:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        variance, mean = (
            each.double() for each in torch.var_mean(wide, _other_axes(input), correction=0)
        )
        sums = count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean])
    total, first, second = _summed(sums, "forward")
    total = total.clamp(min=1)
    return total, first / total, (second / total - (first / total) ** 2).clamp(min=0)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, *moments: Tensor
    ) -> Tensor:
        _, mean, inverse_deviation = moments
        gain = inverse_deviation if weight is None else inverse_deviation * weight
        ctx.save_for_backward(input, gain, *moments)
        output = (input - _by_channel(mean, input)).mul_(_by_channel(gain, input))
        return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)

    @staticmethod
    @eager
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, gain, count, mean, inverse_deviation = ctx.saved_tensors
        normal = (input - _by_channel(mean, input)).mul_(_by_channel(inverse_deviation, input))
        grad, axes = grad.to(normal.dtype), _other_axes(input)
        # These two are this rank's own, like any parameter's gradient.
        of_bias, of_weight = grad.sum(axes), (grad * normal).sum(axes)
        of_input = None
        if ctx.needs_input_grad[0]:
            shift, slope = _summed(torch.stack([of_bias, of_weight]), "backward") / count
            of_input = normal.mul_(-_by_channel(slope, input)).add_(grad)
            of_input.sub_(_by_channel(shift, input)).mul_(_by_channel(gain, input))
        needed = ctx.needs_input_grad
        of_parameters = of_weight if needed[1] else None, of_bias if needed[2] else None
        return of_input, *of_parameters, None, None, None
