"""Every private name of PyTorch that ringreduce relies on. A test checks that each still exists."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo.compiled_autograd
import torch._dynamo.eval_frame
import torch.utils._pytree
from torch import Tensor


def _private(name: str) -> Any:
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        raise ImportError(
            f"PyTorch {torch.__version__} has no torch.{name}, which ringreduce.torch needs. "
            "Install a version that docs/pytorch.md lists, or a newer ringreduce."
        ) from None


_private("nn.modules.batchnorm._BatchNorm")
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
call_after_backward = _private("autograd.Variable._execution_engine.queue_callback")
current_node = _private("_C._current_autograd_node")
current_task = _private("_C._current_graph_task_id")  # -1 outside backward()
tree_map = _private("utils._pytree.tree_map")
to_dlpack = _private("_C._to_dlpack")
sparse_values = _private("Tensor._values")
_will_run = _private("_C._will_engine_execute_node")
_skip_code = _private("_dynamo.eval_frame.skip_code")
_storage_of, _users_of = _private("_C._storage_address"), _private("_C._storage_Use_Count")
_private("_dynamo.compiled_autograd.in_compiled_autograd_region")
_private("Tensor._backward_hooks")
_private("Tensor._version")
# A tensor's version rises with each change in place, unless that goes through `.data`.
version_of = operator.attrgetter("_version")

# With this attribute, an optimizer is stepped by GradScaler after an overflow too.
HANDLES_SCALING = "_step_supports_amp_scaling"
# Schedulers set this on the optimizer that they are given.
WAS_STEPPED = "_opt_called"
# An optimizer that has called its base class's __init__ has this, and so takes hooks.
STEP_HOOKS = "_optimizer_step_post_hooks"


def users_of(tensors: Iterable[Tensor]) -> Iterator[int]:
    """Count the tensors that share each one's memory, itself included."""
    return map(_users_of, map(_storage_of, tensors))


def current_stream(device: int) -> int:
    """Return its handle. The public call makes an object, which takes many times as long."""
    handle: int = _current_stream()(device)
    return handle


@functools.cache
def _current_stream() -> Any:
    return _private("_C._cuda_getCurrentRawStream")  # A build for the CPU has none.


def will_accumulate(param: Tensor) -> bool:
    """From a parameter's hook, say whether this is `backward()` and not `torch.autograd.grad`."""
    if (node := current_node()) is None:  # Compiled autograd has none.
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(_will_run(node))
    except RuntimeError:  # It refuses to answer for a leaf under autograd.grad, and only there.
        return False


def is_in_compiled_backward() -> bool:
    return torch._dynamo.compiled_autograd.in_compiled_autograd_region


def never_trace(function: Callable[..., Any]) -> None:
    """Keep torch.compile out of this function, without `torch.compiler.disable`'s cost per call."""
    _skip_code(function.__code__)


def forget_step_of(scaler: torch.amp.GradScaler) -> None:
    """Otherwise it refuses to unscale again before its next update()."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def revive_hooks(param: Tensor) -> None:
    """`torch.utils.swap_tensors` leaves a tensor its list of hooks, but stops calling them."""
    param._backward_hooks = param._backward_hooks
