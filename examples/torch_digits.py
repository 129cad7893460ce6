"""Train a small network on scikit-learn's handwritten digits, in PyTorch.

Stop it and go on with any number of ranks:

    ringrun -np 2 python examples/torch_digits.py --checkpoint digits.pt --epochs 10
    ringrun -np 3 python examples/torch_digits.py --checkpoint digits.pt --epochs 20
"""

import argparse
from pathlib import Path

import torch
from digits import load_data
from torch import nn

import ringreduce.torch as hvd

BATCH = 64  # over all ranks, so that the result does not depend on their number

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
arguments = parser.parse_args()

hvd.init()
device = "cpu"
if torch.cuda.is_available():
    device = "cuda"
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
images, test_images, labels, test_labels = (torch.tensor(a, device=device) for a in load_data())

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), model.named_parameters()
)
if hvd.rank() == 0 and arguments.checkpoint and arguments.checkpoint.exists():
    saved = torch.load(arguments.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
hvd.broadcast_optimizer_state(optimizer, root_rank=0)

steps_per_epoch = -(-len(labels) // BATCH)
for epoch in range(optimizer.global_step // steps_per_epoch, arguments.epochs):
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
    for batch in order.split(BATCH):
        own = hvd.shard(batch)
        optimizer.zero_grad()
        optimizer.set_samples(len(own))  # the shares can differ by one
        nn.functional.cross_entropy(model(images[own]), labels[own]).backward()
        optimizer.step()

    with torch.no_grad():
        correct = (model(hvd.shard(test_images)).argmax(1) == hvd.shard(test_labels)).sum()
    accuracy = hvd.allreduce(correct, op=hvd.Sum).item() / len(test_labels)
    if hvd.rank() == 0:
        step = optimizer.global_step
        print(
            f"epoch {epoch + 1:2}  global step {step:3}  test accuracy {accuracy:.1%}", flush=True
        )
    if hvd.rank() == 0 and arguments.checkpoint:
        unfinished = arguments.checkpoint.with_suffix(".part")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, unfinished)
        unfinished.replace(arguments.checkpoint)
