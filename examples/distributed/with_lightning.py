"""Lightning on ringreduce: ringrun -np 2 python examples/distributed/with_lightning.py"""

import lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

import ringreduce.torch

ringreduce.torch.init_process_group()  # This is the only line that is ours.


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
        self.error = MeanSquaredError()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.error.update(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


torch.manual_seed(0)
x, ranks = torch.randn(256, 8), dist.get_world_size()
data = TensorDataset(x, x.sum(1, keepdim=True).tanh())
sampler = torch.utils.data.DistributedSampler(data)
loader, model = DataLoader(data, 32 // ranks, sampler=sampler), Regression()
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=ranks, max_epochs=5, barebones=True
)
trainer.fit(model, loader)
trainer.test(model, loader, verbose=False)
trainer.print(f"final loss {model.error.compute():.6f}")  # The metric adds up all ranks' errors.
