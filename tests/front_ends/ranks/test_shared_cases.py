"""What holds for the DistributedOptimizer of every front end."""

import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.groups.process_sets import group_of

from support import RANK, SIZE, assert_same_bits_everywhere, notices, only_on, several_ranks
from trainers import TRAINERS

pytestmark = pytest.mark.parametrize("trainer", TRAINERS)


@pytest.mark.parametrize("passes", [1, 2])
def test_ranks_equal_one_process_on_the_joined_batch(trainer, passes):
    rng, start = np.random.default_rng(0), np.zeros(5)
    options = {"lr": 0.05, "momentum": 0.5}
    ours = trainer(start, backward_passes_per_step=passes, **options)
    alone = trainer(start, distributed=False, **options)
    for _ in range(15):
        x = rng.normal(size=(13, 5)).astype(np.float32)
        y = x @ np.arange(5, dtype=np.float32)
        alone.fit(x, y)
        for rows in np.array_split(rr.shard(13), passes):
            ours.fit(x[rows], y[rows], samples=len(rows))
    assert ours.global_step == 15
    assert np.abs(alone.w).max() > 3
    np.testing.assert_allclose(ours.w, alone.w, rtol=0, atol=1e-5)
    assert_same_bits_everywhere(ours.w)


@only_on(2)
@pytest.mark.parametrize(("samples", "w"), [({}, -4), ({"samples": 1}, -5)])
def test_uneven_numbers_of_batches(trainer, samples, w):
    model = trainer()
    for _ in range([3, 5][RANK]):
        model.apply(1, **samples)
    model.join()
    assert (model.global_step, model.w) == (5, w)
    model.apply(1, **samples)
    assert (model.global_step, model.w) == (6, w - 1)


def test_one_batch_in_all(trainer):
    model = trainer(lr=0.1)
    if RANK == SIZE - 1:
        model.apply(2, samples=1)
    model.join()
    assert (model.global_step, model.w) == (1, np.float32(-0.2))


def test_only_updates_count(trainer):
    model, steps = trainer(backward_passes_per_step=4), []
    for _ in range(8):
        model.apply(1)
        steps.append(model.global_step)
    assert (steps, model.w) == ([0, 0, 0, 1, 1, 1, 1, 2], -8)


def test_a_flush_or_a_join_applies_what_is_left(trainer):
    model = trainer(backward_passes_per_step=2)
    for finish in (model.flush, model.join):
        for _ in range(5):
            model.apply(1)
        finish()
    model.flush()
    assert (model.global_step, model.w) == (6, -10)


@only_on(2)
def test_samples_weight_the_average(trainer):
    model = trainer()
    model.apply([4, 0][RANK], samples=[1, 3][RANK])
    assert model.w == -1


def test_an_empty_batch_adds_nothing(trainer):
    model = trainer(backward_passes_per_step=2)
    for gradient, samples in [(7, 1), (7, 1), (np.nan, 0), (2, 3), (np.nan, 0), (np.nan, 0)]:
        model.apply(gradient, samples=samples)
    assert (model.global_step, model.w) == (2, -9)


def test_an_overflow_on_one_rank_is_skipped_on_all(trainer):
    model = trainer(momentum=0.5, skip_nonfinite=True)
    with notices() as said:
        model.apply(np.inf if RANK == SIZE - 1 else 1)
    assert (model.global_step, model.skipped_steps, model.w) == (0, 1, 0)
    (notice,) = said
    assert f"is not finite for rank {SIZE - 1} " in notice
    model.apply(1)
    assert (model.global_step, model.skipped_steps, model.w) == (1, 1, -1)


@pytest.mark.parametrize("momentum", [None, 0.5])
def test_a_broadcast_carries_the_step_and_the_learning_rate(trainer, momentum):
    model = trainer(w=RANK, lr=0.5 if RANK else 0.001, momentum=momentum)
    if RANK == 0:
        model.restore_step(7)
    model.broadcast()
    assert (model.global_step, model.lr, model.w) == (7, np.float32(0.001), 0)
    model.apply(1)
    assert (model.global_step, model.w) == (8, np.float32(-0.001))


@only_on(2)
def test_gradients_given_directly(trainer):
    model = trainer()
    model.apply([1, 3][RANK])
    assert model.w == -2


@several_ranks
def test_replicas_that_differ_get_one_notice(trainer):
    model = trainer(w=RANK)
    with notices() as said:
        for _ in range(3):
            model.apply(1)
    (notice,) = said
    assert f"replicas are not equal at global step {trainer.first_check}" in notice


@several_ranks
def test_learning_rates_that_differ_get_one_notice(trainer):
    model = trainer(lr=1.0 + RANK)
    with notices() as said:
        for _ in range(3):
            model.apply(0)
    (notice,) = said
    assert "The learning rate differs: 1.0 for rank 0" in notice


@several_ranks
def test_ranks_at_different_steps_are_stopped(trainer):
    model = trainer()
    model.restore_step(RANK)
    for _ in range(trainer.first_check):
        model.apply(1)
    with pytest.raises(Exception, match="Mismatched optimizers"):
        model.apply(1)
    model.broadcast()
    model.apply(1)
    assert model.global_step == model.w * -1 == trainer.first_check + 1


@only_on(2)
def test_a_joined_rank_adds_its_passes_to_the_next_update(trainer):
    model = trainer(backward_passes_per_step=2)
    for _ in range([3, 6][RANK]):
        model.apply(2)
    model.join()
    assert (model.global_step, model.w) == (3, -9)


def test_a_sum_travels_compressed(trainer):
    ones = np.ones(20_000)  # on a GPU, shorter ones travel as they are
    model = trainer(0 * ones, op=rr.Sum, compression=rr.Compression.fp16)
    model.apply(1.0001 * ones)
    assert (model.w == -SIZE).all()


@only_on(4)
def test_a_heavy_rank_does_not_overflow_sixteen_bits(trainer):
    ones = np.ones(20_000)
    model = trainer(0 * ones, compression=rr.Compression.fp16)
    model.apply(20_000 * ones, samples=[97, 1, 1, 1][RANK])
    assert (model.w == -20_000).all()


def test_gradients_are_divided_before_they_are_narrowed(trainer):
    if trainer.__name__.startswith("Jax"):
        pytest.skip("it has no gradient_predivide_factor")
    ones = np.ones(20_000)
    model = trainer(0 * ones, compression=rr.Compression.fp16, gradient_predivide_factor=8)
    model.apply(1e5 * ones)
    assert (model.w == -8 * float(np.float16(1e5 / 8))).all()


def after_five_updates(trainer):
    """The sixth and seventh are not due for a comparison of the replicas."""
    model = trainer()
    for _ in range(5):
        model.apply(0)
    return model


@several_ranks
def test_learning_rates_are_compared_at_every_update(trainer):
    model = after_five_updates(trainer)
    model.set_lr(1.0 + RANK)
    with notices() as said:
        model.apply(0)
    (notice,) = said
    assert "at global step 5. The learning rate differs: 1.0 for rank 0" in notice


@several_ranks
@pytest.mark.parametrize("event", ["broadcast", "load"])
def test_replicas_are_compared_straight_after(trainer, event):
    model = after_five_updates(trainer)
    model.shift(RANK)
    with notices() as said:
        model.apply(0)
    assert said == []
    model.broadcast() if event == "broadcast" else model.restore_step(2)
    model.shift(RANK)
    with notices() as said:
        model.apply(0)
    assert len(said) == 1


@only_on(2)
def test_a_second_join_copies_from_the_rank_that_trained_longest(trainer):
    first, second = trainer(), trainer()
    for _ in range([1, 2][RANK]):
        first.apply(2)
        second.apply(2)
    first.join()
    # Rank 0 is the last to join when rank 1, which has joined already, gives zeros to this call.
    if RANK == 0:
        rr.allreduce(0)
    second.join()
    assert (second.global_step, second.w) == (2, -3)


@pytest.mark.parametrize("passes_before", [0, 3])
def test_a_snapshot_brings_training_back(trainer, passes_before):
    if not hasattr(trainer, "state"):
        pytest.skip("its state is a value")
    model = trainer(momentum=0.5, backward_passes_per_step=2)

    def train(passes):
        for _ in range(passes):
            model.apply(1 + RANK)
        return float(model.w), int(model.global_step)

    train(passes_before)
    with model.state() as state:
        snapshot = state.snapshot()
    expected = train(5)
    for _ in range(2):
        with model.state() as state:
            state.restore(snapshot)
        assert train(5) == expected
    model.shift(RANK)
    model.restore_step(expected[1] + RANK)
    with model.state() as state:
        state.sync(group_of(rr.global_process_set), 0)
    assert train(0) == expected


@pytest.mark.parametrize("option", ["replicas_to_aggregate", "max_staleness"])
def test_relaxed_updates_are_refused(trainer, option):
    with pytest.raises(NotImplementedError, match="work for NumPy, CuPy and PyTorch"):
        trainer(**{option: 1})
