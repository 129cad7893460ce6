"""DDP and FSDP2 end where one process on the joined batch does."""

import contextlib
import copy
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import ringreduce as rr

RANK, SIZE = dist.get_rank(), dist.get_world_size()
BATCHES = torch.randn(4, SIZE, 3, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.branch = nn.Linear(8, 8)

    def forward(self, batch, takes_branch=True):
        return (self.branch if takes_branch else torch.tanh)(self.layers(batch)).square().mean()


def train(model, losses_of, steps=range(4), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)
    for step in steps:
        optimizer.zero_grad()
        for loss in losses_of(model, step):
            loss.backward()
        optimizer.step()
    return model


def own_loss(model, step):
    yield model(BATCHES[step, RANK])


def alone(loss_of=lambda model, step, rank: model(BATCHES[step, rank])):
    return train(Net(), lambda m, step: [loss_of(m, step, rank) / SIZE for rank in range(SIZE)])


def assert_same(model, expected):
    whole = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    torch.testing.assert_close(whole, list(expected.parameters()))


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook])
def test_ddp(hook):
    ddp = DistributedDataParallel(Net(), bucket_cap_mb=1e-4)
    if hook:
        ddp.register_comm_hook(None, hook)
    assert_same(train(ddp, own_loss), alone())


def test_no_sync():
    def losses_of(ddp, step):
        for index, row in enumerate(BATCHES[step, RANK]):
            with ddp.no_sync() if index < 2 else contextlib.nullcontext():
                yield ddp(row) / 3

    assert_same(train(DistributedDataParallel(Net()), losses_of), alone())


def test_unused_parameters():
    def loss_of(model, step, rank):
        return model(BATCHES[step, rank], takes_branch=rank == step)

    ddp = DistributedDataParallel(Net(), find_unused_parameters=True)
    assert_same(train(ddp, lambda m, step: [loss_of(m, step, RANK)]), alone(loss_of))


def test_join():
    ddp = DistributedDataParallel(Net())
    with ddp.join():
        train(ddp, own_loss, range(4 if RANK else 2))
    assert_same(ddp, alone(lambda m, step, rank: m(BATCHES[step, rank]) * (rank > 0 or step < 2)))


def test_a_hook_that_reduces_in_its_callbacks(gloo):
    def trained(group, megabytes):
        ddp = DistributedDataParallel(Net(), process_group=group, bucket_cap_mb=megabytes)
        state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return train(ddp, own_loss)

    assert_same(trained(None, 25), trained(gloo, 25))
    weights = torch.cat([each.detach().view(-1) for each in trained(None, 1e-4).parameters()])
    assert weights.equal(rr.broadcast_object(weights))


def test_sparse_gradients():
    torch.manual_seed(0)
    table = nn.Embedding(9, 2, sparse=True)
    (ddp := DistributedDataParallel(copy.deepcopy(table)))(torch.tensor([0, RANK])).sum().backward()
    (table(torch.tensor([0] * SIZE + [*range(SIZE)])).sum() / SIZE).backward()
    torch.testing.assert_close(ddp.module.weight.grad.to_dense(), table.weight.grad.to_dense())


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook])
def test_a_mismatch_in_backward_is_an_error(hook):
    ddp = DistributedDataParallel(Net(), process_group=(group := dist.new_group()))
    if hook:
        ddp.register_comm_hook(group, hook)
    loss = ddp(BATCHES[0, RANK])
    with pytest.raises(RuntimeError, match="Mismatched"):
        loss.backward() if RANK else dist.barrier(group)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(SIZE,), *[(2, 2)] * (SIZE == 4)])
def test_fsdp2_resumes_from_a_distributed_checkpoint(shape):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])

    def sharded():
        fully_shard((model := Net()).layers, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)

    folder = rr.broadcast_object(RANK or tempfile.mkdtemp())
    model, optimizer = sharded()
    train(model, own_loss, range(2), optimizer)
    checkpoint.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder)
    model, optimizer = sharded()
    checkpoint.load(
        state := dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder
    )
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    assert_same(train(model, own_loss, range(2, 4), optimizer), alone())
    RANK or shutil.rmtree(folder)
