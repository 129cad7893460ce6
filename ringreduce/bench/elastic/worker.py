"""One worker of the benchmark's jobs. It notes each update in a file, until it is told to stop."""

import ctypes
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from ringreduce.bench.torch_models import MODELS
from ringreduce.bench.training import LEARNING_RATE, MOMENTUM

_RESETS = 100


def _stepper(model: torch.nn.Module, optimizer: Any, name: str) -> Callable[[], None]:
    batch = torch.randn(MODELS[name].batch_size, *MODELS[name].sample_shape)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()
        optimizer.step()

    return step


def _note(folder: Path, step: int, size: int, attempt: object) -> None:
    with open(folder / "updates", "a") as file:
        file.write(json.dumps([time.monotonic(), os.getpid(), step, size, attempt]) + "\n")


def _under_torchrun(folder: Path, name: str, model: Any, sgd: Any) -> None:
    """Rank 0 saves a checkpoint after each update, where ours commits."""
    attempt, done = os.environ["TORCHELASTIC_RESTART_COUNT"], 0
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/store{attempt}", rank=rank, world_size=size)
    if (folder / "saved").exists():
        done, weights, buffers = torch.load(folder / "saved")
        model.load_state_dict(weights)
        sgd.load_state_dict(buffers)
    ddp = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    step = _stepper(ddp, sgd, name)
    for number in itertools.count(done + 1):
        step()
        _note(folder, number, size, attempt)
        if rank == 0:
            torch.save([number, model.state_dict(), sgd.state_dict()], folder / "saving")
            (folder / "saving").replace(folder / "saved")


def _elastic(folder: Path, name: str, model: Any, sgd: Any, only_costs: bool) -> None:
    import ringreduce.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())
    step, state = _stepper(model, optimizer, name), hvd.elastic.TorchState(model, optimizer)
    own, used = psutil.Process(), list[tuple[int, int]]()

    def train(state: Any) -> None:
        attempt = hvd.broadcast_object(time.time())
        while True:
            step()
            _note(folder, optimizer.global_step, hvd.size(), attempt)
            state.commit()

    def reset_often(state: Any) -> None:
        step()
        state.commit()
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that malloc keeps is not a leak.
        used.append((own.memory_info().rss, own.num_fds()))
        if len(used) <= _RESETS:
            hvd.barrier()
            raise (
                hvd.HorovodInternalError() if len(used) % 2 else hvd.elastic.HostsUpdatedInterrupt()
            )

    hvd.elastic.run(reset_often if only_costs else train)(state)
    tensors = [*model.state_dict().values(), *(v for s in sgd.state.values() for v in s.values())]
    copies = [each.clone() for each in tensors]

    def seconds(call: Callable[[], object]) -> float:
        hvd.barrier()
        start = time.perf_counter()
        call()
        return float(max(hvd.allgather_object(time.perf_counter() - start)))

    def copy() -> None:
        for target, source in zip(copies, tensors, strict=True):
            target.copy_(source)

    ratios = [seconds(state.commit) / seconds(copy) for _ in range(21)]
    (early_bytes, early), (late_bytes, late) = (
        [max(column) for column in zip(*part, strict=True)] for part in (used[10:20], used[-10:])
    )
    growth = hvd.allgather_object(((late_bytes - early_bytes) / 2**20, late - early))
    if hvd.rank() == 0:
        costs = [statistics.median(ratios), *map(max, zip(*growth, strict=True))]
        (folder / "costs").write_text(json.dumps(costs))


if __name__ == "__main__":
    mode, model_name, place = sys.argv[1:]
    made = MODELS[model_name].make()
    parts = (
        Path(place),
        model_name,
        made,
        torch.optim.SGD(made.parameters(), LEARNING_RATE, MOMENTUM),
    )
    _under_torchrun(*parts) if mode == "torchrun" else _elastic(*parts, mode == "costs")
