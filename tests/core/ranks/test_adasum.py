"""Adasum against the formula in float64."""

import numpy as np
import pytest

import ringreduce as rr

from support import RANK, SIZE, adasum_of, bfloat16


def inputs(length, dtype=np.float32):
    shared = np.random.default_rng(99).normal(size=length)
    return [
        (shared + np.random.default_rng(r).normal(size=length)).astype(dtype) for r in range(SIZE)
    ]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 2e-2), (bfloat16, 0.2)],
)
@pytest.mark.parametrize("length", [0, 1, 5, 1001, 300_007])
def test_it_follows_the_formula_with_the_same_bits_everywhere(dtype, tolerance, length):
    given = inputs(length, dtype)
    result = rr.allreduce(given[RANK], op=rr.Adasum)
    np.testing.assert_allclose(result.astype(float), adasum_of(given), atol=tolerance, rtol=0)
    assert len(set(rr.allgather_object(result.tobytes()))) == 1
    assert rr.allreduce_(given[RANK], op=rr.Adasum).tobytes() == result.tobytes()


def test_orthogonal_tensors_add_equal_ones_average_and_zeros_change_nothing():
    assert rr.allreduce(np.eye(SIZE)[RANK] * 3, op=rr.Adasum).tolist() == [3] * SIZE
    assert rr.allreduce(np.arange(4.0), op=rr.Adasum).tolist() == [0, 1, 2, 3]
    assert rr.allreduce(np.ones(3) * (RANK == SIZE - 1), op=rr.Adasum).tolist() == [1] * 3
    assert rr.allreduce(np.zeros(3), op=rr.Adasum).tolist() == [0] * 3


def test_each_tensor_has_its_own_weights_when_grouped_or_fused():
    own = [inputs(length)[RANK] * length for length in (3, 70_001, 50)]
    alone = [rr.allreduce(each, op=rr.Adasum).tobytes() for each in own]
    assert [each.tobytes() for each in rr.grouped_allreduce(own, op=rr.Adasum)] == alone
    ops = (rr.Adasum, rr.Adasum, rr.Max, rr.Adasum)
    handles = [
        rr.allreduce_async(x, op=op) for x, op in zip([*own[:2], own[0], own[2]], ops, strict=True)
    ]
    results = [rr.synchronize(each).tobytes() for each in handles]
    assert [*results[:2], results[3]] == alone


def test_a_joined_rank_changes_nothing():
    if RANK == 0:
        assert rr.allreduce(np.arange(3.0), op=rr.Adasum).tolist() == [0, 1, 2]
    rr.join()


def test_refusals():
    with pytest.raises(TypeError, match="not Adasum"):
        rr.allreduce(np.ones(2, int), op=rr.Adasum)
    with pytest.raises(ValueError, match="only allreduce"):
        rr.reducescatter(np.ones(2), op=rr.Adasum)


def test_an_optimizer_leaves_an_infinite_element_alone():
    w = np.array([0, -np.inf])
    rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), op=rr.Adasum).step([np.array([1.0, 0])])
    assert w.tolist() == [-1, -np.inf]
