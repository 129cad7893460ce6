"""FSDP2 on ringreduce. Run it with: ringrun -np 2 python examples/distributed/with_fsdp2.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ringreduce.torch

ringreduce.torch.init_process_group()  # This is the only line that is ours.

torch.manual_seed(0)
x = torch.randn(256, 8)
y = x.sum(1, keepdim=True).tanh()
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

own = slice(dist.get_rank(), None, dist.get_world_size())
for _ in range(5):
    for inputs, targets in zip(x.split(32), y.split(32), strict=True):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[own]), targets[own]).backward()
        optimizer.step()

loss = nn.functional.mse_loss(model(x), y)  # Every rank is needed to gather the weights.
if dist.get_rank() == 0:
    print(f"final loss {loss:.6f}")
