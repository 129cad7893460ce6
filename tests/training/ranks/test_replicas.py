"""Keeping ranks' models and optimizers equal, and noticing when they are not."""

import dataclasses
import types

import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.groups.world import world
from ringreduce.training.distributed_optimizer import parts_of
from ringreduce.training.gradients.checksums import checksums
from ringreduce.training.stateful import TrainingState

from support import (
    RANK,
    SIZE,
    assert_job_still_works,
    assert_same_bits_everywhere,
    notices,
    one_weight,
    several_ranks,
)


def test_broadcast_parameters():
    tied = np.full(70_000, RANK, np.float32)
    items = [("a", tied), ("b", tied), ("count", np.array(RANK)), ("t", np.full((2, 3), RANK).T)]
    params = dict(items[::-1] if RANK % 2 else items)
    rr.broadcast_parameters(params, root_rank=SIZE - 1)
    assert all((array == SIZE - 1).all() for _, array in items)


@pytest.mark.parametrize(
    "make",
    [
        lambda params, lr: rr.optim.SGD(params, lr),
        lambda params, lr: rr.optim.SGD(params, lr, momentum=0.9),
        rr.optim.Adam,
    ],
)
def test_a_checkpoint_loaded_on_one_rank_reaches_all(make):
    saved = np.zeros(3, np.float32)
    earlier = rr.DistributedOptimizer(make([saved], 0.001))
    for _ in range(7):
        earlier.step([[1, 2, 3]])

    w = saved.copy()
    optimizer = rr.DistributedOptimizer(make([w], 0.5))
    if RANK == 0:
        optimizer.load_state_dict(earlier.state_dict())
    rr.broadcast_optimizer_state(optimizer, root_rank=0)
    assert (optimizer.optimizer.lr, optimizer.global_step) == (0.001, 7)
    assert np.array_equal(w, saved)

    for each in (earlier, optimizer):
        each.step([[3, 2, 1]])
    assert np.array_equal(w, saved)
    assert_same_bits_everywhere(w)


@several_ranks
def test_ranks_at_different_steps_do_not_reduce():
    w, optimizer = one_weight()
    if RANK == 0:
        optimizer.load_state_dict(optimizer.state_dict() | {"global_step": 7})
    with pytest.raises(rr.MismatchError, match=r"(?s)step 7 .*step 0 .*broadcast_optimizer_state"):
        optimizer.step([1.0])
    assert w == 0
    rr.broadcast_optimizer_state(optimizer)
    optimizer.step([1.0])
    assert (optimizer.global_step, w) == (8, -1)


@several_ranks
def test_parameters_with_different_names_do_not_reduce():
    params = {"x" if RANK == 1 else "w": np.zeros(1)}
    with pytest.raises(rr.MismatchError, match=r"'w' is missing, but float64 \(1,\) on root"):
        rr.broadcast_parameters(params)
    with pytest.raises(rr.MismatchError, match="with the same parameters"):
        rr.DistributedOptimizer(rr.optim.SGD(params, lr=1)).step(params)


@several_ranks
def test_a_bad_gradient_on_one_rank_loses_nothing():
    w, optimizer = one_weight(backward_passes_per_step=2)
    optimizer.step([1.0])
    with pytest.raises(ValueError if RANK == 1 else rr.MismatchError, match=r"has shape \(2,\)"):
        optimizer.step([[5.0, 5.0] if RANK == 1 else 5.0])
    assert optimizer.step([2.0])
    assert (optimizer.global_step, w) == (1, -3)


@several_ranks
def test_a_refused_pass_keeps_its_place_in_the_update():
    w, optimizer = one_weight(op=rr.Sum, backward_passes_per_step=2)
    if RANK == 1:
        with pytest.raises(ValueError, match="has shape"):
            optimizer.step([[5.0, 5.0]])
    else:
        optimizer.step([1.0])
    assert optimizer.step([10.0])
    assert w == 1 - 11 * SIZE


def test_the_lr_of_an_optimizer_with_no_state_is_broadcast():
    own = types.SimpleNamespace(params=[], step=print, lr=RANK + 0.5)
    rr.broadcast_optimizer_state(rr.DistributedOptimizer(own))
    assert own.lr == 0.5


@several_ranks
def test_samples_on_some_ranks_only():
    w, optimizer = one_weight()
    with pytest.raises(rr.MismatchError, match=r"^rank 1 on \S+ called step\(\) without samples"):
        optimizer.step([1.0], None if RANK == 1 else 4)
    assert w == 0
    assert_job_still_works()


def test_equal_replicas_give_no_notice():
    _, optimizer = one_weight()
    with notices() as logged:
        for _ in range(101):
            optimizer.step([float(RANK)])
    assert logged == []


@several_ranks
def test_different_starting_weights_give_one_notice():
    params = {"same": np.zeros(2), "w": np.full(2, float(RANK == 1))}
    optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1))
    with notices() as logged:
        for _ in range(201):
            optimizer.step({"w": [1, 1]})
    (notice,) = logged
    for part in ("global step 0", "Parameter 'w' differs:", "versus rank 1 on", "broadcast_param"):
        assert part in notice


@several_ranks
def test_a_split_learning_rate_is_noticed_at_once():
    _, optimizer = one_weight()
    for _ in range(4):  # The fifth update compares no parameters.
        optimizer.step([0.0])
    optimizer.optimizer.lr = 0.5 if RANK == 1 else 1
    with notices() as logged:
        for _ in range(200):
            optimizer.step([0.0])
    (notice,) = logged
    for part in ("global step 4", "learning rate differs: 1.0 for", "0.5 for rank 1 on"):
        assert part in notice


@several_ranks
@pytest.mark.parametrize("restart", ["none", "load", "broadcast"])
@pytest.mark.parametrize(("equal", "noticed"), [(1, 2), (2, 4), (33, 64), (64, 164), (165, 264)])
def test_parameters_are_compared_at_growing_intervals(equal, noticed, restart):
    w, optimizer = one_weight()
    for _ in range(0 if restart == "none" else 70):
        optimizer.step([0.0])
    if restart == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    elif restart == "broadcast":
        rr.broadcast_parameters([w])
    start = optimizer.global_step
    with notices() as logged:
        for update in range(noticed):
            w += RANK * (update == equal)
            optimizer.step([0.0])
    assert [f"at global step {start + noticed - 1}." in each for each in logged] == [True]


@several_ranks
def test_a_broadcast_names_the_entry_whose_shape_differs():
    params = {"same": np.full(2, RANK), "cache": np.zeros(3 if RANK == 1 else 2, np.float32)}
    with pytest.raises(rr.MismatchError, match=r"'cache' is float32 \(3,\), but float32 \(2,\) on"):
        rr.broadcast_parameters(params)
    assert params["same"].tolist() == [RANK] * 2
    assert_job_still_works()


def test_a_snapshot_can_be_restored_twice_and_synced():
    w, extra = np.zeros(2), {"seen": np.array(RANK)}
    optimizer = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1, momentum=0.5))
    optimizer.step([[1, 2]])
    state = TrainingState([*parts_of(optimizer), *parts_of(extra)])
    snapshot = state.snapshot()
    for _ in range(2):
        extra["seen"] += 10
        optimizer.step([[1, 2]])
        assert (optimizer.global_step, w.tolist()) == (2, [-2.5, -5])
        state.restore(snapshot)
        assert (optimizer.global_step, w.tolist(), extra["seen"]) == (1, [-1, -2], RANK)
    state.sync(world(), SIZE - 1)
    assert extra["seen"] == SIZE - 1


def test_checksums_see_any_change_and_no_layout():
    rng = np.random.default_rng(0)
    for length in (1, 7, 16, 17, 1000):
        array = rng.normal(size=length).astype(np.float32)
        variants = [array, np.append(array, np.float32(0)), np.roll(array, 1) + (length == 1)]
        for _ in range(20):  # Two changes of sign are the likeliest to cancel.
            variants.append(array * np.where(np.isin(range(length), rng.choice(length, 2)), -1, 1))
        variants = [each.astype(np.float32) for each in variants]
        assert len(set(checksums(variants))) == len({each.tobytes() for each in variants})
    matrix = rng.normal(size=(5, 7))
    assert checksums([matrix]) == checksums([np.asfortranarray(matrix)])


@several_ranks
def test_the_check_can_raise_or_be_off(monkeypatch):
    def set_mode(mode):
        settings = dataclasses.replace(world().settings, replica_check=mode)
        monkeypatch.setattr(world(), "settings", settings)

    w, optimizer = one_weight()
    w += RANK
    set_mode("raise")
    with pytest.raises(rr.MismatchError, match="Parameter 0 differs"):
        optimizer.step([1.0])
    assert w == RANK
    set_mode("off")
    with notices() as logged:
        assert optimizer.step([1.0])
    assert logged == []
