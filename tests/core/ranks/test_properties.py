"""Random calls, checked against NumPy."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import ringreduce as rr

from support import DTYPES, HALVES, RANK, SIZE, assert_reduced, for_all, inputs, ops_for

LAYOUTS = ["c", "fortran", "reversed", "strided"]
SHAPES = st.lists(st.integers(0, 6), max_size=4).map(tuple) | st.tuples(
    st.integers(1, 500), st.integers(1, 300)
)
OPS = [rr.Sum, rr.Average, rr.Min, rr.Max, rr.Product]


def tensors(dtypes):
    layout_by_rank = st.lists(st.sampled_from(LAYOUTS), min_size=SIZE, max_size=SIZE)
    return st.tuples(st.sampled_from(dtypes), SHAPES, layout_by_rank, st.integers(0, 99))


def laid_out(values, layout):
    values = np.asarray(values)
    if layout == "strided":
        own = np.empty((*values.shape, 2), values.dtype)[..., 0]
    elif layout == "reversed" and values.ndim:
        own = np.empty_like(values)[::-1]
    else:
        own = np.empty_like(values, order="F" if layout == "fortran" else "C")
    own[...] = values
    return own


def test_grouped_allreduce():
    def calls(op, in_place):
        changes_type = "iu" if in_place and op is rr.Average else ""
        dtypes = [d for d in DTYPES if op in ops_for(d) and d.kind not in changes_type]
        return st.tuples(st.just(op), st.just(in_place), st.lists(tensors(dtypes), max_size=5))

    def check(example):
        op, in_place, specs = example
        everyone = [inputs(dtype, shape, seed) for dtype, shape, _, seed in specs]
        own = [laid_out(e[RANK], spec[2][RANK]) for e, spec in zip(everyone, specs, strict=True)]
        results = (rr.grouped_allreduce_ if in_place else rr.grouped_allreduce)(own, op=op)
        for tensor, result, values in zip(own, results, everyone, strict=True):
            assert_reduced(result, values, op)
            assert result is tensor if in_place else np.array_equal(tensor, values[RANK])

    for_all(st.one_of(calls(op, in_place) for op in OPS for in_place in (0, 1)), check, 120)


def test_inexact_sums_are_within_the_rounding_bound():
    def check(example):
        dtype, op, shape, seed = example
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(SIZE, *shape)) * 10.0 ** rng.integers(-2, 3, (SIZE, *shape))
        everyone = values.astype(dtype)
        exact = everyone.astype(np.longdouble) / (SIZE if op is rr.Average else 1)
        limits = ml_dtypes.finfo(dtype)
        bound = SIZE * (float(limits.eps) * abs(exact).sum(0) + float(limits.smallest_subnormal))
        result = rr.allreduce(np.asarray(everyone[RANK]), op=op).astype(np.float64)
        assert (abs(result - exact.sum(0)) <= bound).all()

    dtypes = st.sampled_from([*HALVES, np.float32, np.float64])
    for_all(st.tuples(dtypes, st.sampled_from(OPS[:2]), SHAPES, st.integers(0, 99)), check, 40)


def test_broadcast():
    def check(example):
        (dtype, shape, layouts, seed), root, in_place = example
        everyone = inputs(dtype, shape, seed)
        own = laid_out(everyone[RANK], layouts[RANK])
        result = (rr.broadcast_ if in_place else rr.broadcast)(own, root)
        assert np.array_equal(result, everyone[root])
        assert np.array_equal(own, everyone[root if in_place else RANK])

    for_all(st.tuples(tensors(DTYPES), st.integers(0, SIZE - 1), st.booleans()), check, 60)


def test_allgather():
    def check(example):
        (dtype, shape, layouts, seed), rows = example
        everyone = inputs(dtype, (3, *shape), seed)
        parts = [values[:count] for values, count in zip(everyone, rows, strict=True)]
        result = rr.allgather(laid_out(parts[RANK], layouts[RANK]))
        assert result.dtype == dtype
        assert np.array_equal(result, np.concatenate(parts))

    rows_by_rank = st.lists(st.integers(0, 3), min_size=SIZE, max_size=SIZE)
    for_all(st.tuples(tensors(DTYPES), rows_by_rank), check, 60)


def test_shard_is_a_partition():
    def check(example):
        length, options = example
        shares = rr.allgather_object(rr.shard(length, **options).tolist())
        assert sorted(index for share in shares for index in share) == list(range(length))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        assert rr.shard(np.arange(length) * 2, **options).tolist() == [2 * i for i in shares[RANK]]
        assert rr.shard(tuple(range(length)), **options) == shares[RANK]

    numbers = st.integers(0, 2**70)
    options = st.fixed_dictionaries({"shuffle": st.booleans(), "epoch": numbers, "seed": numbers})
    for_all(st.tuples(st.integers(0, 50), options), check, 30)
