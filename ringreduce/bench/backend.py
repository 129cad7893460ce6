"""Our torch.distributed backend beside Gloo, both through torch.distributed's own calls."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import ringreduce as rr
from ringreduce.bench import torch_peer
from ringreduce.bench.measurements import Row, bandwidth_row
from ringreduce.bench.timing import interleave
from ringreduce.bench.torch_models import MODELS
from ringreduce.bench.torch_training import sgd_of, stepper_of
from ringreduce.bench.training import compare

PEER = "Gloo"


def collective(name: str, sizes: list[int]) -> Iterator[Row]:
    with torch_peer.running():
        groups = {"ours": dist.new_group(backend="ringreduce"), "gloo": dist.group.WORLD}
        for size_bytes in sizes:
            yield _row(name, size_bytes, groups)


def _row(name: str, size_bytes: int, groups: dict[str, Any]) -> Row:
    """The row's size is that of the larger of input and output. Gloo's result is the reference."""
    is_shared = name in ("all_gather", "reduce_scatter")
    count = max(1, size_bytes // 4 // (rr.size() if is_shared else 1))
    whole = torch.empty(count * rr.size() if is_shared else count)
    part, call = torch.empty(count if is_shared else 0), _call_of(name)

    def fill() -> None:
        whole.fill_(rr.rank() + 1)
        part.fill_(rr.rank() + 1)

    results = []
    for group in groups.values():
        fill()
        call(whole, part, group=group)
        results.append(torch.cat([whole, part]))
    wrong = rr.allreduce(int((results.pop() != results.pop()).sum()), op=rr.Sum)
    rivals = {rival: partial(call, whole, part, group=group) for rival, group in groups.items()}
    share = (rr.size() - 1) / rr.size()
    bus_factor = {"all_reduce": 2 * share, "broadcast": 1}.get(name, share)
    return bandwidth_row(whole.nbytes, bus_factor, wrong, interleave(rivals, fill), "gloo")


def _call_of(name: str) -> Callable[..., object]:
    # PyTorch 2.13 has renamed these two, and warns of the old names.
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    calls: dict[str, Callable[..., object]] = {
        "all_reduce": lambda whole, _, group: dist.all_reduce(whole, group=group),
        "broadcast": lambda whole, _, group: dist.broadcast(whole, 0, group),
        "all_gather": lambda whole, part, group: gather(whole, part, group),
        "reduce_scatter": lambda whole, part, group: scatter(part, whole, group=group),
    }
    return calls[name]


def train(names: list[str], batch_size: int | None, wrapper: str) -> Iterator[Row]:
    with torch_peer.running():
        groups = dist.new_group(backend="ringreduce"), dist.group.WORLD
        for name in names:
            yield _training_row(name, batch_size or MODELS[name].batch_size, wrapper, groups)


def _training_row(name: str, batch_size: int, wrapper: str, groups: tuple[Any, Any]) -> Row:
    torch.manual_seed(0)
    alone = MODELS[name].make()
    models = [alone, *(_WRAPPERS[wrapper](copy.deepcopy(alone), group) for group in groups)]
    torch.manual_seed(rr.rank())
    batch = torch.randn(batch_size, *MODELS[name].sample_shape)
    steps = [stepper_of(model, sgd_of(model), batch) for model in models]
    for step in steps[1:]:
        # Dropout must leave out the same values in both.
        torch.manual_seed(rr.rank())
        step()
    ours, theirs = (_own_gradients(model) for model in models[1:])
    wrong = int((~torch.isclose(ours, theirs, 1e-3, 1e-5)).sum())
    return {**compare(name, batch_size, *steps), "wrong": rr.allreduce(wrong, op=rr.Sum)}


def _own_gradients(model: nn.Module) -> torch.Tensor:
    grads: list[Any] = [param.grad for param in model.parameters()]
    return torch.cat([getattr(grad, "to_local", grad.detach)().view(-1) for grad in grads])


def _with_ddp(model: nn.Module, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(
        model, process_group=group, gradient_as_bucket_view=True
    )


def _with_fsdp2(model: nn.Module, group: Any) -> nn.Module:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    for block in getattr(model, "layers", model):  # type: ignore[union-attr]
        if list(block.parameters()):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


_WRAPPERS = {"ddp": _with_ddp, "fsdp2": _with_fsdp2}
