"""Checks the arguments of DistributedOptimizer."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ringreduce.core.groups.process_sets import ProcessSet
from ringreduce.core.tensors.arrays import front_end_of
from ringreduce.horovod_api.options import gradient_arithmetic
from ringreduce.torch.compression import array_compressor
from ringreduce.training.broadcasts import has_state
from ringreduce.training.passes.stepper import StepperOptions


def checked_names(optimizer: Any, named_parameters: Any) -> list[tuple[str, Tensor]]:
    # An optimizer that wraps another need not derive from torch's class.
    if not (hasattr(optimizer, "param_groups") and has_state(optimizer)):
        kind, front_end = type(optimizer), front_end_of(optimizer) or "ringreduce"
        other = "" if front_end == "ringreduce.torch" else f" Try the wrapper in {front_end}."
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {kind.__module__}.{kind.__name__}."
            + other
        )
    if named_parameters is None:
        return []
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be (name, parameter) pairs: model.named_parameters()"
        )
    if repeated := [name for name, count in Counter(n for n, _ in pairs).items() if count > 1]:
        raise ValueError(
            f"the names in named_parameters must be unique, and {repeated[0]!r} is not. Give each "
            "model's a prefix, or leave the argument out."
        )
    named = {id(param) for _, param in pairs}
    groups = optimizer.param_groups
    if unnamed := sum(id(param) not in named for group in groups for param in group["params"]):
        raise ValueError(
            f"{unnamed} of the optimizer's parameters were not named in named_parameters. Name "
            "them all, or leave the argument out."
        )
    return pairs


def checked_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer) -> Any:
    if scheduler is None:
        return None
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau follows a metric, not the global step. Leave it out, and step it "
            "yourself with a metric that allreduce has averaged."
        )
    if not (has_state(scheduler) and callable(getattr(scheduler, "step", None))):
        raise TypeError(
            f"scheduler must be one of torch.optim.lr_scheduler's, not {type(scheduler).__name__}"
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("the scheduler is another optimizer's. Make it for the one being wrapped.")
    return scheduler


def checked_settings(
    op: int,
    predivide: float,
    compression: Any,
    sparse_as_dense: bool,
    skip_nonfinite: bool,
    process_set: ProcessSet,
) -> StepperOptions:
    how = replace(gradient_arithmetic(op, predivide), compression=array_compressor(compression))
    return StepperOptions(how, sparse_as_dense, skip_nonfinite, process_set)
