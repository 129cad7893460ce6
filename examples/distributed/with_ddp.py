"""DDP on ringreduce. Run it with: ringrun -np 2 python examples/distributed/with_ddp.py"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ringreduce.torch

ringreduce.torch.init_process_group()  # This is the only line that is ours.

torch.manual_seed(0)
x = torch.randn(256, 8)
data = TensorDataset(x, y := x.sum(1, keepdim=True).tanh())
loader = DataLoader(data, 32 // dist.get_world_size(), sampler=DistributedSampler(data))
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
ddp = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(ddp.parameters(), 0.1)

for epoch in range(5):
    loader.sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(inputs), targets).backward()
        optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {nn.functional.mse_loss(model(x), y):.6f}")
