"""What DistributedOptimizer applies, and when."""

import numpy as np
import pytest

import ringreduce as rr

from support import (
    HALVES,
    RANK,
    SIZE,
    assert_same_bits_everywhere,
    notices,
    one_weight,
    only_on,
    several_ranks,
)

OPTIMIZERS = {
    "sgd": lambda params: rr.optim.SGD(params, lr=0.05),
    "momentum": lambda params: rr.optim.SGD(params, lambda step: 0.05 / (1 + step), momentum=0.9),
    "adam": lambda params: rr.optim.Adam(params, lr=0.01, weight_decay=0.01),
}


def model():
    return {"w": np.linspace(-1, 1, 5, dtype=np.float32), "b": np.zeros((), np.float32)}


def gradients(params, x, y):
    error = x @ params["w"] + params["b"] - y
    return {"w": x.T @ error / len(x), "b": error.mean()}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize(("uneven", "passes"), [(False, 1), (True, 1), (True, 3)])
def test_ranks_equal_one_process_on_the_joined_batch(make, uneven, passes):
    rng = np.random.default_rng(0)
    alone, params = model(), model()
    plain = make(alone)
    optimizer = rr.DistributedOptimizer(make(params), backward_passes_per_step=passes)
    for _ in range(100):
        sizes = rng.integers(1, 9, SIZE * passes) if uneven else np.full(SIZE, 4)
        x = rng.normal(size=(sizes.sum(), 5)).astype(np.float32)
        y = x.sum(axis=1) + 1
        plain.step(gradients(alone, x, y))
        for rows in np.split(np.arange(len(x)), sizes.cumsum()[:-1])[RANK::SIZE]:
            optimizer.step(gradients(params, x[rows], y[rows]), len(rows) if uneven else None)

    assert optimizer.global_step == 100
    assert_same_bits_everywhere(*params.values())
    for key in params:
        np.testing.assert_allclose(params[key], alone[key], rtol=0, atol=1e-5)
        if SIZE == passes == 1:
            assert params[key].tobytes() == alone[key].tobytes()


def test_only_applied_updates_count():
    _, optimizer = one_weight(backward_passes_per_step=4)
    seen = [(optimizer.step([1.0]), optimizer.global_step) for _ in range(8)]
    assert [step for _, step in seen] == [0, 0, 0, 1, 1, 1, 1, 2]
    assert [applied for applied, _ in seen] == [False, False, False, True] * 2


def test_flush_applies_what_is_left():
    w, optimizer = one_weight(backward_passes_per_step=2)
    for _ in range(2):
        for _ in range(5):
            optimizer.step([1.0])
        assert optimizer.flush()
        assert not optimizer.flush()
    assert (optimizer.global_step, w) == (6, -10)


@pytest.mark.parametrize(("samples", "expected"), [(None, -12 / SIZE), (2, -12)])
def test_flush_with_passes_on_one_rank_only(samples, expected):
    w, optimizer = one_weight(backward_passes_per_step=2)
    if RANK == SIZE - 1:
        optimizer.step([12.0], samples)
    assert optimizer.flush()
    assert w == expected


def test_a_reused_gradient_buffer_is_neither_kept_nor_changed():
    w, optimizer = one_weight(backward_passes_per_step=2)
    buffer = np.zeros((), np.float32)
    for value in (1, 10):
        buffer[...] = value
        optimizer.step([buffer])
        assert buffer == value
    assert w == -11


@only_on(2)
def test_samples_weigh_the_average():
    w, optimizer = one_weight()
    optimizer.step([[4.0, 0.0][RANK]], samples=[1, 3][RANK])
    assert w == -1


def test_empty_batches_count_for_nothing():
    w, optimizer = one_weight()
    assert optimizer.step([3.0 if RANK == 0 else np.nan], samples=int(RANK == 0))
    assert not optimizer.step([np.nan], samples=0)
    assert (optimizer.global_step, w) == (1, -3)


@only_on(2)
@pytest.mark.parametrize(("op", "expected"), [(rr.Average, -2), (rr.Sum, -4)])
def test_gradients_given_directly(op, expected):
    w, optimizer = one_weight(op=op)
    optimizer.step([[1, 3][RANK]])
    assert w == expected


@only_on(2)
def test_missing_gradients():
    params = {key: np.ones(1, np.float32) for key in ("abc" if RANK else "cba")}
    optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1, weight_decay=0.5))
    optimizer.step({"b": [4], "c": None} if RANK else {"a": [2]})
    assert {key: value.item() for key, value in params.items()} == {"a": -0.5, "b": -1.5, "c": 1}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weighting_half_gradients_does_not_overflow(dtype):
    w = np.zeros(1, dtype)
    optimizer = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1))
    optimizer.step([np.array([57344], dtype)], samples=1 + 100 * RANK)
    assert w.astype(float) == -57344


def test_any_object_with_params_and_step():
    class Recorder:
        params = (np.zeros(2), np.zeros(1))

        def step(self, grads):
            self.grads = grads

    optimizer = rr.DistributedOptimizer(Recorder(), op=rr.Sum)
    optimizer.step([np.ones(2), None])
    assert optimizer.optimizer.grads[0].tolist() == [SIZE, SIZE]
    assert optimizer.optimizer.grads[1] is None
    restored = rr.DistributedOptimizer(Recorder())
    restored.load_state_dict(optimizer.state_dict())
    assert restored.global_step == 1


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_one_rank_overflowing_skips_the_update_on_all(bad):
    params = {"fine": np.zeros(1, np.float32), "w": np.zeros(1, np.float32)}
    optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1), skip_nonfinite=True)
    with notices() as logged:
        assert not optimizer.step({"fine": [1], "w": [bad if RANK == SIZE - 1 else 1]})
    assert (optimizer.global_step, optimizer.skipped_steps) == (0, 1)
    assert params["fine"] == params["w"] == 0
    assert len(logged) == 1
    assert f"parameter 'w' is not finite for rank {SIZE - 1} on" in logged[0]

    assert optimizer.step({"fine": [1], "w": [1]})
    assert (optimizer.global_step, optimizer.skipped_steps, params["w"]) == (1, 1, -1)


@several_ranks
def test_finite_gradients_whose_sum_overflows_are_skipped():
    w, optimizer = one_weight(op=rr.Sum, skip_nonfinite=True)
    with notices() as logged:
        assert not optimizer.step([3e38])
    assert w == 0
    assert "overflowed when combined" in logged[0]


def test_100_skips_in_a_row_raise():
    _, optimizer = one_weight(skip_nonfinite=True)
    with notices():
        for grad in [np.nan] * 99 + [1.0] + [np.nan] * 99:
            optimizer.step([grad])
        with pytest.raises(rr.RingReduceError, match="100 updates in a row"):
            optimizer.step([np.nan])


def test_evaluating_over_shards_counts_each_sample_once():
    own = rr.shard(np.arange(5.0))
    total, count = rr.grouped_allreduce([own.sum(), len(own)], op=rr.Sum)
    assert (total / count, count) == (2.0, 5)


def test_unequal_batches_do_not_overflow_under_compression():
    w, optimizer = one_weight(compression=rr.Compression.fp16)
    optimizer.step([20000.0 if SIZE == 4 else 60000.0], samples=1 if RANK else 97)
    assert w == pytest.approx(-20000 if SIZE == 4 else -60000, rel=2e-3)
