"""Sharded optimizers and Adasum, over arrays."""

import gc
import pickle

import numpy as np
import pytest

import ringreduce as rr

from support import RANK, SIZE, adasum_of


def make(**options):
    params = {
        "big": np.ones((300, 301)),
        "odd": np.ones((300, 301)).T,
        "a": np.ones(7),
        "b": np.ones(()),
    }
    return params, rr.DistributedOptimizer(rr.optim.Adam(params, lr=0.1), **options)


def grads(params, step, rank=RANK):
    luck = np.random.default_rng([step, rank])
    return {k: luck.normal(size=p.shape) for k, p in params.items() if (k, step) != ("a", 1)}


def as_bytes(params):
    return {key: each.tobytes() for key, each in params.items()}


@pytest.mark.parametrize("passes", [1, 2])
def test_it_equals_an_unsharded_one_through_joins_and_broadcasts(passes):
    results = []
    for sharded in (False, True):
        params, optimizer = make(sharded=sharded, backward_passes_per_step=passes)
        for epoch in range(3):
            for step in range((RANK + epoch) % SIZE * 3 + epoch):
                optimizer.step(grads(params, step))
            optimizer.join()
            rr.broadcast_optimizer_state(optimizer, SIZE - 1)
        slots = optimizer.consolidate_state_dict()["optimizer"]["slots"]
        means = {key: each["mean"] for key, each in slots.items()}
        results.append((as_bytes(params), as_bytes(means), optimizer.global_step))
    assert results[0] == results[1]


def test_a_rank_may_join_after_it_alone_has_freed_another_optimizer():
    (params, dropped), (_, optimizer) = make(sharded=True), make(sharded=True)
    dropped.step(grads(params, 0))
    if RANK == 0:
        del dropped
        gc.collect()
    for step in range(3 if RANK or SIZE == 1 else 0):
        optimizer.step(grads(params, step))
    optimizer.join()
    assert optimizer.consolidate_state_dict()["optimizer"]["slots"]["big"]["updates"] == 3


@pytest.mark.parametrize("before", ["nothing", "a step", "a join and a load"])
def test_a_load_that_a_joined_rank_has_missed_counts(before):
    params, source = make()
    source.step(grads(params, 0))
    is_active, results = RANK > 0 or SIZE == 1, []
    for sharded in (False, True):
        params, optimizer = make(sharded=sharded)
        if before != "nothing" and (is_active or before == "a step"):
            optimizer.step(grads(params, 3))
        if before == "a join and a load":
            optimizer.join()
            optimizer.load_state_dict(optimizer.consolidate_state_dict())
        if is_active:
            optimizer.load_state_dict(source.state_dict())
            optimizer.step(grads(params, 2))
        optimizer.join()
        slots = optimizer.consolidate_state_dict()["optimizer"]["slots"]
        results.append((as_bytes(params), as_bytes({k: v["mean"] for k, v in slots.items()})))
    assert results[0] == results[1]


@pytest.mark.skipif(SIZE == 1, reason="needs 2 ranks or more")
def test_a_rank_that_frees_its_shard_and_joins_is_named():
    params, optimizer = make(sharded=True)
    optimizer.step(grads(params, 0))
    if RANK:
        with pytest.raises(rr.MismatchError, match=r"rank 0 on \S+ joined without handing over"):
            optimizer.step(grads(params, 1))
    del optimizer
    gc.collect()
    rr.join()


def test_a_rank_holds_its_share_and_the_consolidated_state_loads_anywhere():
    params, optimizer = make(sharded=True)
    optimizer.step(grads(params, 0))
    assert optimizer.optimizer._slots["big"]["mean"].size == 300 * 301 // SIZE
    with pytest.raises(RuntimeError, match="consolidate_state_dict"):
        optimizer.state_dict()
    with pytest.raises(TypeError, match="consolidate_state_dict"):
        pickle.dumps(optimizer)
    state, twins = optimizer.consolidate_state_dict(), [make(sharded=True), make()]
    for their_params, twin in twins:
        for key, value in params.items():
            their_params[key][...] = value
        if RANK == 0:
            twin.load_state_dict(state)
        rr.broadcast_optimizer_state(twin)
    for own, each in [(params, optimizer), *twins]:
        each.step(grads(own, 2))
        assert (as_bytes(own), each.global_step) == (as_bytes(params), 2)


def test_an_unknown_optimizer_is_not_sharded():
    class Mine(rr.optim.SGD):
        def step(self, grads):
            super().step(grads)

    with pytest.raises(TypeError, match="Mine cannot be sharded"):
        rr.DistributedOptimizer(Mine([np.ones(2)], lr=1), sharded=True)


def test_adasum_combines_the_changes_of_each_ranks_own_optimizer():
    params, optimizer = make(op=rr.Adasum)
    expected = {key: each.copy() for key, each in params.items()}
    alone = [rr.optim.Adam(make()[0], lr=0.1) for _ in range(SIZE)]
    for step in range(3):
        optimizer.step(grads(params, step))
        for rank, each in enumerate(alone):
            each.params = {key: value.copy() for key, value in expected.items()}
            each.step(grads(params, step, rank))
        for key, value in expected.items():
            value += adasum_of([each.params[key] - value for each in alone])
            np.testing.assert_allclose(params[key], value, atol=1e-12)
    assert optimizer.global_step == 3


def test_ranks_may_commit_unequally_often_after_an_uneven_last_batch():
    # Ranks free an optimizer that they have dropped at different times.
    params, dropped = make(sharded=True)
    dropped.step(grads(params, 0))
    if RANK == 0:
        del dropped
        gc.collect()
    optimizer = rr.DistributedOptimizer(rr.optim.Adam([np.zeros(70_000)]), sharded=True)
    sampler = rr.elastic.ElasticSampler(SIZE + 1)
    state = rr.elastic.ObjectState(optimizer=optimizer, sampler=sampler)
    for epoch in range(2):
        for index, _ in enumerate(sampler):
            optimizer.step([np.ones(70_000)], samples=1)
            sampler.record_batch(index, 1)
            state.commit()
        state.commit()
        sampler.set_epoch(epoch + 1)
    assert optimizer.consolidate_state_dict()["optimizer"]["slots"][0]["updates"] == 4
