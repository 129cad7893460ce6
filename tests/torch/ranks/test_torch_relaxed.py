"""Backup workers and bounded staleness, and the scheduler that they need."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, ReduceLROnPlateau, StepLR

import ringreduce.torch as hvd

from support import COMM, RANK, SIZE, in_turn, notices, several_ranks
from torch_support import DEVICE, assert_close, assert_same_everywhere, backward, sgd, weight

LAST = SIZE - 1
ASYNC = {"replicas_to_aggregate": 1, "max_staleness": 100}


def step(opt, w, gradient=1.0, times=1):
    for _ in range(times):
        opt.zero_grad()
        backward((w, gradient))
        opt.step()


def scheduled(w, **options):
    plain = torch.optim.SGD([w], lr=1)
    scheduler = LambdaLR(plain, lambda step: 10.0**step)
    return hvd.DistributedOptimizer(plain, scheduler=scheduler, **options)


def test_the_scheduler_follows_the_global_step_through_skips_and_checkpoints():
    opt = scheduled(w := weight(), skip_nonfinite=True)
    with notices():
        for gradient in (1.0, float("nan"), 1.0):
            step(opt, w, gradient)
    torch.save(opt.state_dict(), file := io.BytesIO())
    resumed = scheduled(w)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    step(resumed, w, times=2)
    assert (w.item(), resumed.global_step) == (-1111, 4)


def test_schedulers_that_cannot_follow_it():
    plain, other = (torch.optim.SGD([weight()], lr=1) for _ in range(2))
    for scheduler, error, message in [
        (ReduceLROnPlateau(plain), TypeError, "follows a metric"),
        (StepLR(other, 1), ValueError, "another optimizer's"),
        (lambda step: 1, TypeError, "lr_scheduler"),
    ]:
        with pytest.raises(error, match=message):
            hvd.DistributedOptimizer(plain, scheduler=scheduler)


@several_ranks
@pytest.mark.parametrize("end", ["flush", "join"])
def test_a_late_rank_catches_up_in_step_and_keeps_its_own_gradient(end):
    opt = scheduled(w := weight(), **ASYNC)
    in_turn((0, lambda: step(opt, w, times=3)))
    if RANK == LAST:
        backward((w, 2.0))
        assert w.item() == 0
        opt.step()
        assert w.grad.item() == 2
    with notices() as logged:
        getattr(opt, end)()
    assert (w.item(), opt.global_step, opt.param_groups[0]["lr"], logged) == (-2111, 4, 1e4, [])


@several_ranks
def test_backup_workers_equal_one_process_on_their_joined_batch():
    torch.manual_seed(0)
    alone = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model, batches = copy.deepcopy(alone), torch.randn(3, 4 * LAST, 2, 4, 4)
    reference, plain = (torch.optim.Adam(each.parameters(), 0.1) for each in (alone, model))
    opt = hvd.DistributedOptimizer(plain, replicas_to_aggregate=LAST)
    for batch in batches:
        reference.zero_grad()
        alone(batch).square().mean().backward()
        reference.step()
        if RANK != LAST:
            opt.zero_grad()
            for part in batch[RANK::LAST].split([1, 3]):
                opt.set_samples(len(part))
                model(part).square().mean().backward()
            opt.step()
    COMM.Barrier()
    if RANK == LAST:
        model(batches[0]).sum().backward()
        opt.set_samples(1)
        opt.step()
    opt.flush()
    assert (opt.global_step, opt.dropped_gradients) == (3, 1)
    assert_same_everywhere(model.parameters())
    assert_close(model.weight, alone.weight, 1e-4)


@several_ranks
def test_a_finite_schedule_holds_while_late_gradients_come_in():
    plain = torch.optim.SGD([w := weight()], lr=1)
    opt = hvd.DistributedOptimizer(plain, scheduler=OneCycleLR(plain, 1, total_steps=10), **ASYNC)
    in_turn((0, lambda: step(opt, w, times=10)), (LAST, lambda: step(opt, w)))
    opt.join()
    assert (opt.global_step, plain.param_groups[0]["lr"]) == (11, pytest.approx(1 / 25e4))


class Halving:
    def compress(self, tensor):
        return tensor / 2, None

    def decompress(self, tensor, context):
        return tensor * 2


@several_ranks
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sparse_as_dense": True},
        {"compression": hvd.Compression.bf16},
        {"compression": Halving()},
    ],
)
def test_sparse_and_unused_parameters_and_a_last_pass_before_join(options):
    table, w, unused = (
        nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1)),
        weight(),
        weight(),
    )
    opt = sgd([table.weight, w, unused], **ASYNC, **options)
    if RANK == LAST:
        (table(torch.tensor([2, 0, 2])).sum() + w).backward()
    opt.join()
    assert opt.global_step == 1
    assert_close(torch.cat([table.weight[:, 0], w[None], unused[None]]), [-1, 0, -2, -1, 0], 0.01)


@several_ranks
def test_it_takes_over_from_an_optimizer_that_waits_for_all():
    step(warm_up := sgd([w := weight()]), w)
    opt = sgd([w], **ASYNC)
    in_turn((0, lambda: step(opt, w, times=2)))
    hvd.join()
    assert w.item() == -3
    with pytest.raises(ValueError, match="newer DistributedOptimizer"):
        warm_up.step()


@several_ranks
def test_what_cannot_be_right_is_refused():
    opt = sgd([w := weight()], **ASYNC)
    scaler, own_scheduler = torch.amp.GradScaler(DEVICE), StepLR(opt, 1, 0.5)
    scaler.scale(w * 1).backward()
    for attempt, message in [
        (lambda: scaler.step(opt), "GradScaler"),
        (lambda: opt.step(lambda: 0), "closure"),
        (opt.synchronize, "synchronize"),
        (lambda: copy.deepcopy(opt), "state_dict"),
        (lambda: opt.add_param_group({"params": [weight()]}), "add the group there"),
        (lambda: sgd(nn.LazyLinear(1).parameters(), **ASYNC), "Run the model once"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
    assert opt.global_step == 0
    step(opt, w)
    own_scheduler.step()
    with pytest.raises(ValueError, match="Pass the scheduler to DistributedOptimizer"):
        step(opt, w)
    opt.param_groups[0] |= {"lr": 1, "momentum": 0.5}
    with pytest.raises(ValueError, match="momentum of parameter group 0 was changed"):
        step(opt, w)
    opt.param_groups[0]["momentum"] = 0
    opt.join()
