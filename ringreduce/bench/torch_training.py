"""Training steps of PyTorch, beside DDP on Gloo or on NCCL."""

import copy
import ctypes
import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import ringreduce.torch as hvd
from ringreduce.bench import torch_peer
from ringreduce.bench.measurements import Row
from ringreduce.bench.torch_models import MODELS
from ringreduce.bench.training import LEARNING_RATE, MOMENTUM, Step, compare
from ringreduce.training.gradients.same_data import same_data

PEER = "DDP"


def train(names: list[str], batch_size: int | None, on_gpu: bool = False) -> Iterator[Row]:
    if on_gpu:
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    with torch_peer.running("nccl" if on_gpu else "gloo"):
        for name in names:
            yield _row(name, batch_size or MODELS[name].batch_size, "cuda" if on_gpu else "cpu")


def sharded(names: list[str], batch_size: int | None) -> Iterator[Row]:
    with torch_peer.running("gloo"):
        for name in names:
            yield _sharded_row(name, batch_size or MODELS[name].batch_size)


def _sharded_row(name: str, batch_size: int) -> Row:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    alone = MODELS[name].make().eval()
    ours, theirs = copy.deepcopy(alone), copy.deepcopy(alone)
    batch = torch.randn(batch_size, *MODELS[name].sample_shape)
    plain = torch.optim.AdamW(alone.parameters(), LEARNING_RATE)
    own = hvd.DistributedOptimizer(
        torch.optim.AdamW(ours.parameters(), LEARNING_RATE), sharded=True
    )
    zero = ZeroRedundancyOptimizer(theirs.parameters(), torch.optim.AdamW, lr=LEARNING_RATE)
    ddp = nn.parallel.DistributedDataParallel(theirs, gradient_as_bucket_view=True)
    rivals = (alone, plain), (ours, own), (ddp, zero)
    steps = [stepper_of(model, optimizer, batch) for model, optimizer in rivals]
    same_data.calls_left = 0
    for step in steps[:2] * 3:  # All ranks have the same batch, so the weights must stay equal.
        step()
    pairs = zip(ours.parameters(), alone.parameters(), strict=True)
    wrong = sum(int((~torch.isclose(mine, other, 1e-5, 1e-7)).sum()) for mine, other in pairs)

    def held(optimizer: torch.optim.Optimizer) -> int:
        return sum(each.nbytes for slots in optimizer.state.values() for each in slots.values())

    return {
        **compare(name, batch_size, *steps),
        "state": max(hvd.allgather_object(held(own) / held(plain))),
        "wrong": sum(hvd.allgather_object(wrong)),
    }


def sgd_of(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)


def stepper_of(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    return step


def _row(name: str, batch_size: int, device: str) -> Row:
    finish, peak = (
        (torch.cuda.synchronize, _peak_on_gpu) if device == "cuda" else (lambda: None, _peak_memory)
    )
    torch.manual_seed(0)
    alone = MODELS[name].make().to(device)
    ours, theirs = copy.deepcopy(alone), copy.deepcopy(alone)
    torch.manual_seed(hvd.rank())
    batch = torch.randn(batch_size, *MODELS[name].sample_shape, device=device)

    sgd = sgd_of(ours)
    peak_alone = peak(stepper_of(ours, sgd, batch))
    hvd.broadcast_parameters(ours.state_dict())
    hvd.broadcast_optimizer_state(sgd)
    step = stepper_of(ours, hvd.DistributedOptimizer(sgd, ours.named_parameters()), batch)
    added_memory = hvd.allgather_object(peak(step) - peak_alone)

    ddp = nn.parallel.DistributedDataParallel(theirs, gradient_as_bucket_view=True)
    peer = stepper_of(ddp, sgd_of(theirs), batch)
    row = compare(name, batch_size, stepper_of(alone, sgd_of(alone), batch), step, peer, finish)

    sizes = [param.numel() * param.element_size() for param in ours.parameters()]
    wrong = sum(int((hvd.broadcast(p.detach(), 0) != p).sum()) for p in ours.parameters())
    return {
        **row,
        "added_copies": max(added_memory) / sum(sizes),
        "wrong": sum(hvd.allgather_object(wrong)),
    }


def _peak_on_gpu(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    for _ in range(4):
        step()
    return torch.cuda.max_memory_allocated()


def _peak_memory(step: Step) -> int:
    """Return the most bytes that were resident during a few steps."""
    hvd.allreduce_(torch.zeros(1 << 20))  # This touches the shared memory that init() has mapped.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    for _ in range(4):
        step()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
