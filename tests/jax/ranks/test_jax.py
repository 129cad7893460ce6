import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ringreduce as rr
import ringreduce.jax as rj

from support import (
    RANK,
    SIZE,
    adasum_of,
    assert_job_still_works,
    assert_same_bits_everywhere,
    notices,
    only_on,
    several_ranks,
)

BOTH_WAYS = pytest.mark.parametrize("compiled", [lambda f: f, jax.jit], ids=["eager", "jit"])
ROWS = 2 * SIZE
# Each collective, and the same thing on an array that holds every rank's input.
COLLECTIVES = {
    "average": (rj.allreduce, lambda x, _: x.mean(0)),
    "scaled sum": (
        lambda x: rj.allreduce(x, op=rj.Sum, prescale_factor=0.5, postscale_factor=6),
        lambda x, _: 3 * x.sum(0),
    ),
    "allgather": (rj.allgather, lambda x, _: x.reshape(-1, 3)),
    "broadcast": (lambda x: rj.broadcast(x, SIZE - 1), lambda x, _: x[-1]),
    "uneven reducescatter": (
        lambda x: rj.reducescatter(x[1:]),
        lambda x, rank: jnp.array_split(x.mean(0)[1:], SIZE)[rank],
    ),
    "alltoall": (rj.alltoall, lambda x, rank: x[:, 2 * rank : 2 * rank + 2].reshape(-1, 3)),
}


@BOTH_WAYS
@pytest.mark.parametrize("kind", COLLECTIVES)
def test_values_and_gradients_equal_one_process(kind, compiled):
    ours, alone = COLLECTIVES[kind]
    everyone = jnp.asarray(np.random.default_rng(0).normal(size=(SIZE, ROWS, 3)), jnp.float32)

    def loss(result, rank):
        return (rank + 1) * jnp.sin(result).sum()

    own = everyone[RANK]
    np.testing.assert_allclose(compiled(ours)(own), alone(everyone, RANK), atol=1e-5)
    expected = jax.jit(jax.grad(lambda x: sum(loss(alone(x, r), r) for r in range(SIZE))))(everyone)
    inside = compiled(jax.grad(lambda x: loss(ours(x), RANK)))(own)
    outside = jax.grad(compiled(lambda x: loss(ours(x), RANK)))(own)
    np.testing.assert_allclose([inside, outside], [expected[RANK]] * 2, atol=1e-4)


@BOTH_WAYS
def test_a_tree_keeps_its_structure_and_types(compiled):
    tree = {"a": [jnp.full(3, RANK, jnp.bfloat16), None], "n": jnp.int32(RANK), "s": 2.0}
    result = compiled(rj.allreduce)(tree)
    assert jax.tree.structure(result) == jax.tree.structure(tree)
    assert [leaf.dtype for leaf in jax.tree.leaves(result)] == ["bfloat16", "float32", "float32"]
    assert (result["a"][0][0], result["n"], result["s"]) == ((SIZE - 1) / 2, (SIZE - 1) / 2, 2)


def test_calls_keep_their_order_in_and_out_of_compiled_functions():
    @jax.jit
    def step(slow, fast):
        slow = jax.lax.fori_loop(0, 3 * RANK, lambda _, x: x @ x, slow)
        rj.allreduce(jnp.ones(2))  # constant, and unused
        return rj.allreduce(slow, op=rj.Sum), rj.allreduce(fast, op=rj.Max)

    for _ in range(10):
        slow, fast = step(jnp.eye(600), RANK)
        assert rj.allgather_object(RANK) == list(range(SIZE))
        assert (slow[0, 0], fast) == (SIZE, SIZE - 1)


def test_outside_jit_rows_may_differ():
    assert rj.allgather(jnp.full(RANK, RANK)).tolist() == [r for r in range(SIZE) for _ in range(r)]


@several_ranks
def test_trees_with_other_keys_do_not_pair_up():
    with pytest.raises(rj.MismatchError, match="leaves"):
        rj.allreduce({"a" if RANK else "b": 1.0})
    assert_job_still_works()


@several_ranks
def test_a_refusal_on_one_rank_reaches_all():
    with pytest.raises(TypeError if RANK == 1 else rj.MismatchError, match=r"\['mask'\]"):
        rj.allreduce({"mask": jnp.ones(2, bool if RANK == 1 else float)})
    assert_job_still_works()


@several_ranks
def test_in_jit_rows_must_agree_and_the_job_goes_on():
    with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError"):
        jax.jit(rj.allgather)(jnp.ones(1 + RANK)).block_until_ready()
    assert jax.jit(rj.allreduce)(1.0) == 1


@pytest.mark.skipif("DOUBLE_BUILD" in os.environ, reason="those have no GPU arrays")
def test_the_way_for_other_back_ends_gives_the_same(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    tx, zero = rj.DistributedOptimizer(optax.sgd(1)), jnp.zeros(2)
    updates, state = jax.jit(tx.update)(zero + 2 * RANK, tx.init(zero), zero, samples=3)
    assert (updates.tolist(), state.global_step) == ([1 - SIZE] * 2, 1)


def test_max_has_no_gradient():
    with pytest.raises(TypeError, match="Max has no gradient"):
        jax.grad(lambda x: rj.allreduce(x, op=rj.Max))(1.0)


def test_a_whole_epoch_in_a_scan_with_clipping_and_a_schedule():
    inner = optax.chain(optax.clip_by_global_norm(1), optax.sgd(lambda step: 1.0 + step))
    tx = rj.DistributedOptimizer(inner, backward_passes_per_step=2)
    params = {"w": jnp.zeros(SIZE, jnp.bfloat16)}

    def step(carry, _):
        params, state = carry
        updates, state = tx.update({"w": 8 * jax.nn.one_hot(RANK, SIZE, dtype=jnp.bfloat16)}, state)
        return (optax.apply_updates(params, updates), state), state.global_step

    (params, _), steps = jax.lax.scan(step, (params, tx.init(params)), length=5)
    assert steps.tolist() == [0, 1, 1, 2, 2]
    np.testing.assert_allclose(params["w"].astype(float), -3 / SIZE**0.5, rtol=0.02)


def test_one_transformation_serves_two_models_and_join_copies_other_trees():
    tx, zero = rj.DistributedOptimizer(optax.sgd(1), backward_passes_per_step=2), jnp.zeros(())
    states = [tx.init(zero), tx.init(zero)]
    for _ in range(2):
        updates, states = zip(*map(tx.update, [zero + 1, zero + 10], states), strict=True)
    assert updates == (-2, -20)
    _, state, stats = tx.join(zero, states[0], {"mean": zero + RANK})
    assert (state.global_step, len(set(rj.allgather_object(float(stats["mean"]))))) == (1, 1)


def test_the_wrong_optimizer_for_a_front_end():
    with pytest.raises(TypeError, match=r"ringreduce\.jax\.$"):
        rr.DistributedOptimizer(optax.sgd(1))
    with pytest.raises(TypeError, match="must be an Optax transformation"):
        rj.DistributedOptimizer(optax.sgd)
    with pytest.raises(TypeError, match="only once"):
        rj.DistributedOptimizer(rj.DistributedOptimizer(optax.sgd(1)))


def test_random_keys_and_extra_arguments():
    noise = optax.add_noise(0.0, 0.5, key=jax.random.key(RANK))
    inner = optax.chain(noise, optax.sgd(1.0), optax.contrib.reduce_on_plateau())
    optimizer, params = rj.DistributedOptimizer(inner, backward_passes_per_step=2), jnp.zeros(())
    (state,) = rj.broadcast_optimizer_state((optimizer.init(params),))
    assert state.inner_state[0].rng_key == jax.random.key(0)
    assert optimizer.join(params, state)[0] == 0
    _, state = optimizer.update(jnp.ones(()), state, params, value=1.0)
    assert rj.broadcast_optimizer_state((state,))[0].passes == 0
    params, state, key = optimizer.join(params, state, jax.random.key(RANK), value=1.0)
    assert (params, state.global_step) == (-1, 1)
    assert key == rj.broadcast(key, 0)


def trained(optimizer, grads, params=None, state=None):
    """One compiled scan over the gradients."""
    params = jnp.ones(2) if params is None else params

    def step(carry, grad):
        updates, state = optimizer.update(grad * carry[0], carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    start = params, optimizer.init(params) if state is None else state
    return jax.block_until_ready(jax.jit(lambda: jax.lax.scan(step, start, grads)[0])())


def everyones_gradients(batches):
    return jnp.asarray(np.random.default_rng(0).normal(size=(SIZE, batches, 2)), jnp.float32)


@pytest.mark.parametrize("ours_is", ["inside", "around"])
def test_multi_steps_equals_one_process_across_a_join(ours_is):
    adamw, grads = optax.adamw(0.1), everyones_gradients(4)
    expected, _ = trained(optax.MultiSteps(adamw, 2), grads.mean(0))
    ours = rj.DistributedOptimizer(adamw if ours_is == "inside" else optax.MultiSteps(adamw, 2))
    whole = optax.MultiSteps(ours, 2) if ours_is == "inside" else ours
    with notices() as said:
        halfway = ours.join(*trained(whole, grads[RANK, :3]))
        params, state = trained(whole, grads[RANK, 3:], *halfway)
    np.testing.assert_allclose(params, expected, rtol=1e-5)
    assert_same_bits_everywhere(np.asarray(params))
    step = (state.inner_opt_state if ours_is == "inside" else state).global_step
    assert (step, said) == (2 if ours_is == "inside" else 4, [])


@only_on(2)
def test_what_multi_steps_around_ours_has_accumulated_is_each_ranks_own():
    ours = rj.DistributedOptimizer(optax.sgd(0.5))
    whole = optax.MultiSteps(ours, 2)
    params, state = trained(whole, jnp.ones(([1, 7][RANK], 2)))
    # Updates that it throws away are not taken for loads, which would start the checks anew.
    assert ours._wrapper._shared.averager.policy.schedule.events == [1, 7][RANK]
    with notices() as said:
        params, state = ours.join(params, state)
    assert (state.inner_opt_state.global_step, state.mini_step) == (3, 1)
    assert bool(state.acc_grads.any()) == (RANK == 1)
    (notice,) = said
    assert "join dropped 1 of" in notice
    state = rj.broadcast_optimizer_state(state, 1)
    assert (state.gradient_step, state.mini_step, state.acc_grads.any()) == (3, 0, False)


def test_join_refuses_passes_that_it_could_not_apply():
    ours, zero = rj.DistributedOptimizer(optax.sgd(1), backward_passes_per_step=2), jnp.zeros(())
    with pytest.raises(TypeError, match="Wrap the whole chain"):
        ours.join(zero, optax.chain(ours, optax.scale(2)).init(zero))


@pytest.mark.parametrize(
    "skipping",
    [
        lambda inner: optax.apply_if_finite(inner, 5),
        lambda inner: optax.MultiSteps(inner, 1, should_skip_update_fn=optax.skip_not_finite),
    ],
    ids=["apply_if_finite", "MultiSteps"],
)
def test_a_wrapper_that_skips_updates(skipping):
    sgd, grads = optax.sgd(0.1), everyones_gradients(3)
    overflowing = grads.at[-1, 1].set(jnp.inf)
    expected, _ = trained(skipping(sgd), overflowing.mean(0))
    with notices() as said:
        params, _ = trained(rj.DistributedOptimizer(skipping(sgd)), overflowing[RANK])
    np.testing.assert_allclose(params, expected, rtol=1e-5)
    assert said == []
    with notices() as said:
        trained(skipping(rj.DistributedOptimizer(sgd)), grads[RANK])
    (notice,) = said
    assert "Put the wrapper inside" in notice


def test_samples_through_multi_steps_around_ours_get_a_notice():
    whole, params = optax.MultiSteps(rj.DistributedOptimizer(optax.sgd(1)), 2), jnp.zeros(2)
    with notices() as said:
        jax.jit(whole.update)(jnp.ones(2), whole.init(params), params, samples=3)
    assert ["without regard to their samples" in each for each in said] == [True]


@several_ranks
def test_a_leaf_takes_the_roots_shape_or_is_named():
    tree = {"a": 1.0, "table": jnp.full(2 + RANK, RANK)}
    assert rj.broadcast_parameters(tree, 1)["table"].tolist() == [1, 1, 1]
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"'table'.* is int32 \(\d,\), but"):
        jax.block_until_ready(jax.jit(rj.broadcast_parameters)(tree))
    assert jax.jit(rj.allreduce)(1.0) == 1
    with pytest.raises(rj.MismatchError, match=r"'extra'.* but missing on root rank 0"):
        rj.broadcast_parameters({"a": 1.0, "extra": 1.0} if RANK else {"a": 1.0})


@BOTH_WAYS
def test_adasum_combines_the_updates(compiled):
    optimizer = rj.DistributedOptimizer(optax.adam(0.5, eps=0), op=rj.Adasum)
    params = jnp.zeros(2)
    grads = [np.float32([7, rank - 0.5]) for rank in range(SIZE)]
    updates, state = compiled(optimizer.update)(grads[RANK], optimizer.init(params), params)
    np.testing.assert_allclose(updates, adasum_of([-0.5 * np.sign(g) for g in grads]), atol=1e-4)
    assert state.global_step == 1
