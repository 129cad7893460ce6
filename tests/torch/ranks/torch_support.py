"""Helpers for the torch tests that run on every rank."""

import torch
from torch import nn

import ringreduce.torch as hvd

from support import COMM, RANK, SIZE

DEVICE = torch.empty(0).device.type


def weight(*values):
    return nn.Parameter(torch.tensor(values or 0.0))


def sgd(params, lr=1.0, **options):
    return hvd.DistributedOptimizer(torch.optim.SGD(params, lr=lr), **options)


def backward(*pairs):
    """Give each parameter its gradient, through autograd."""
    sum((param * torch.as_tensor(grad)).sum() for param, grad in pairs).backward()


def assert_close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach(), expected.detach(), atol=tolerance, rtol=tolerance)


def assert_same_everywhere(tensors):
    assert len(set(COMM.allgather(str([each.tolist() for each in tensors])))) == 1


def train_both(
    make_model, loop, make_optimizer=None, steps=3, shape=(6,), tolerance=1e-5, **options
):
    """Run `loop(model, optimizer, batch)` on shares of each batch, and alone on the whole."""
    models = []
    for distributed in (True, False):
        torch.manual_seed(0)
        model = make_model()
        optimizer = (make_optimizer or (lambda p: torch.optim.SGD(p, 0.05, 0.9)))(
            model.parameters()
        )
        if distributed:
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
            wrapper = optimizer
        for batch in torch.randn(steps, 4 * SIZE, *shape):
            loop(model, optimizer, batch[RANK::SIZE] if distributed else batch)
        models.append(model)
    assert_same_everywhere(models[0].parameters())
    for ours, reference in zip(*(model.state_dict().values() for model in models), strict=True):
        assert_close(ours, reference, 0 if SIZE == 1 else tolerance)
    return wrapper


def perceptron(width=6):
    return nn.Sequential(
        nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )


def loss_of(model, batch):
    return (model(batch) - 1).square().mean()


def plain_loop(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()
