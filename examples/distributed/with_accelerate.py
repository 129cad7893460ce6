"""Accelerate on ringreduce: ringrun -np 2 python examples/distributed/with_accelerate.py"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ringreduce.torch

ringreduce.torch.init_process_group()  # This is the only line that is ours.
accelerator = Accelerator(cpu=True)

torch.manual_seed(0)
x = torch.randn(256, 8)
data = TensorDataset(x, y := x.sum(1, keepdim=True).tanh())
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
prepared, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), 0.1),
    DataLoader(data, 32 // accelerator.num_processes),
)

for _ in range(5):
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(prepared(inputs), targets))
        optimizer.step()

accelerator.print(f"final loss {nn.functional.mse_loss(model(x), y):.6f}")
