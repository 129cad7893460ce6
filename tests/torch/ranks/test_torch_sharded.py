"""Sharded optimizers, against unsharded ones, and Adasum."""

import copy
import gc

import numpy as np
import pytest
import torch
from torch import nn, optim

import ringreduce as rr
import ringreduce.torch as hvd

from support import RANK, SIZE, adasum_of, several_ranks


def make(kind=optim.AdamW, **options):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(260, 257, False), nn.Tanh(), nn.Linear(257, 3, kind is not optim.Muon)
    )
    return model, hvd.DistributedOptimizer(kind(model.parameters(), lr=0.01), **options)


def loss_of(model, step, rank=RANK):
    batch = torch.randn(4, 260, generator=torch.Generator().manual_seed(step * 100 + rank))
    return model(batch.to(model[0].weight.device)).square().mean()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", "Adagrad", "ASGD", "Adafactor", "Muon"])
def test_it_equals_an_unsharded_one_with_clipping_a_scheduler_and_uneven_data(name):
    results = []
    for sharded in (False, True):
        model, optimizer = make(getattr(optim, name), sharded=sharded)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for epoch in range(2):
            train(model, optimizer, range(1 + (RANK + epoch) % SIZE))
            optimizer.join()
            scheduler.step()
        state = optimizer.consolidate_state_dict()["state"]
        results.append((model.state_dict(), {k: v for k, v in state.items() if v}))
        assert optimizer.global_step == 2 * SIZE
    assert_same(*results)


def test_a_rank_holds_its_share_and_the_consolidated_state_loads_anywhere():
    model, optimizer = make(sharded=True)
    train(model, optimizer, range(2))
    assert abs(optimizer.state[model[0].weight]["exp_avg"].numel() - 260 * 257 / SIZE) < 1
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    state, twins = optimizer.consolidate_state_dict(), [make(sharded=True), make()]
    for other, twin in twins:
        other.load_state_dict(model.state_dict())
        if RANK == 0:
            twin.load_state_dict(copy.deepcopy(state))
        hvd.broadcast_optimizer_state(twin, 0)
    for own, each in [(model, optimizer), *twins]:
        train(own, each, range(2, 4))
        assert_same(own.state_dict(), model.state_dict())
        assert each.global_step == 4


def test_a_scaler_a_closure_and_a_new_group():
    results = []
    for sharded in (False, True):
        model, optimizer = make(sharded=sharded)
        device = model[0].weight.device
        scaler, extra = torch.amp.GradScaler(device.type), nn.Parameter(torch.ones(70_000))
        for step in range(4):
            optimizer.zero_grad()
            overflow = torch.inf if (step, RANK) == (1, 0) else 1
            scaler.scale(loss_of(model, step) * overflow + extra.mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            if step == 2:
                extra.grad = None
                optimizer.add_param_group({"params": [extra]})
        optimizer.step(lambda o=optimizer, m=model: (o.zero_grad(), loss_of(m, 9).backward())[1])
        results.append((model.state_dict(), extra.detach(), optimizer.global_step))
    assert_same(*results)


def test_an_optimizer_that_couples_parameters_is_refused():
    with pytest.raises(TypeError, match="LBFGS cannot be sharded"):
        make(optim.LBFGS, sharded=True)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_adasum_combines_the_changes_of_each_ranks_own_optimizer(is_scaled):
    model, optimizer = make(lambda params, lr: optim.SGD(params, lr, 0.9), op=hvd.Adasum)
    scaler = torch.amp.GradScaler(model[0].weight.device.type, enabled=is_scaled)
    alone = [copy.deepcopy(model) for _ in range(SIZE)]
    optimizers = [optim.SGD(each.parameters(), 0.01, 0.9) for each in alone]
    for step in range(3):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        for rank, (each, own) in enumerate(zip(alone, optimizers, strict=True)):
            each.load_state_dict(before)
            own.zero_grad()
            loss_of(each, step, rank).backward()
            own.step()
        for key, value in model.state_dict().items():
            change = adasum_of([(each.state_dict()[key] - before[key]).cpu() for each in alone])
            np.testing.assert_allclose((value - before[key]).cpu(), change, atol=1e-7)
    assert optimizer.global_step == 3


def test_step_hooks_see_the_whole_parameters_and_gradients():
    def norms_seen(sharded):
        (model, optimizer), seen = make(sharded=sharded), []

        def look(inner, *_):
            params = inner.param_groups[0]["params"]
            seen.extend(each.norm().item() for p in params for each in (p, p.grad))

        optimizer.register_step_pre_hook(look)
        optimizer.register_step_post_hook(look)
        train(model, optimizer, range(2))
        return seen

    assert_same(norms_seen(True), norms_seen(False))


@pytest.mark.parametrize("change", ["one more", "one fewer"])
def test_groups_change_only_while_the_state_is_whole(change):
    def run(sharded, is_whole):
        model, optimizer = make(sharded=sharded)
        train(model, optimizer, range(2))
        if is_whole:
            optimizer.load_state_dict(optimizer.consolidate_state_dict())
        params = optimizer.param_groups[0]["params"]
        if change == "one more":
            params.insert(0, nn.Parameter(torch.ones(9999)))
        else:
            optimizer.state.pop(params.pop(1), None)
        train(model, optimizer, range(2))
        return model.state_dict()

    assert_same(run(True, True), run(False, False))
    with pytest.raises(ValueError, match="have changed since its first step"):
        run(True, False)
    gc.collect()  # A later join would try to move that optimizer's shards.


def test_the_wrapped_optimizer_saves_and_loads_only_a_whole_state():
    model, optimizer = make(sharded=True)
    train(model, optimizer, range(1))
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.optimizer.state_dict()
    whole = optimizer.consolidate_state_dict()["state"]
    assert_same((saved := optimizer.optimizer.state_dict())["state"], whole)
    train(model, optimizer, range(1))
    optimizer.optimizer.load_state_dict(saved)
    assert_same(optimizer.state_dict()["state"], whole)


@several_ranks
def test_a_load_on_some_ranks_needs_a_broadcast_from_one_of_them():
    model, optimizer = make(sharded=True)
    train(model, optimizer, range(1))
    whole = optimizer.consolidate_state_dict()
    if RANK == 1:
        optimizer.load_state_dict(whole)
    for call in (
        optimizer.consolidate_state_dict,
        lambda: hvd.broadcast_optimizer_state(optimizer, 0),
    ):
        with pytest.raises(rr.MismatchError, match=r"rank 1 on .* loaded"):
            call()
    hvd.broadcast_optimizer_state(optimizer, 1)
    assert_same(optimizer.consolidate_state_dict()["state"], whole["state"])


@several_ranks
def test_a_consolidated_state_does_not_outlast_a_join():
    model, optimizer = make(sharded=True)
    train(model, optimizer, range(1))
    optimizer.consolidate_state_dict()
    train(model, optimizer, range(RANK))
    optimizer.join()
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
