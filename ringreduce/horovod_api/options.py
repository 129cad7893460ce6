"""Reads the arguments that Horovod's front ends share."""

from typing import Any

from ringreduce.core.checks import finite
from ringreduce.core.ops import Average, ReduceOp, Sum, checked_op
from ringreduce.core.tensors.staging import Arithmetic


def chosen_op(op: Any, average: bool | None = None) -> ReduceOp:
    if op is not None and average is not None:
        raise ValueError("The op parameter supersedes average. Pass only one of them.")
    if op is None:
        return Sum if average is not None and not average else Average
    return checked_op(op)


def gradient_arithmetic(op: Any, predivide: float) -> Arithmetic:
    how = Arithmetic(chosen_op(op))
    if finite(predivide, "gradient_predivide_factor") == 1:
        return how
    if how.op is not Average or predivide <= 0:
        raise ValueError("gradient_predivide_factor must be positive, and needs op=Average")
    return Arithmetic(Average, prescale=1 / predivide, postscale=predivide)


def weights_in(local_layers: Any) -> list[Any]:
    """Return the weights of one layer or of a list of layers. None has no weights."""
    layers = [local_layers] if hasattr(local_layers, "weights") else local_layers or []
    if not all(hasattr(layer, "weights") for layer in layers):
        raise ValueError("local_layers must be a Keras layer, or a list of them")
    return [variable for layer in layers for variable in layer.weights]
