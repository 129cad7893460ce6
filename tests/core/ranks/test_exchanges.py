"""Reducescatter, alltoall, grouped allgather, scale factors and compression."""

import numpy as np
import pytest

import ringreduce as rr

from support import (
    DTYPES,
    HALVES,
    RANK,
    SIZE,
    assert_reduced,
    bfloat16,
    inputs,
    one_weight,
    only_on,
    ops_for,
    several_ranks,
)

TOTAL = SIZE * (SIZE + 1) // 2


def own_share(everyone):
    return np.array_split(everyone, SIZE, axis=1)[RANK]


def test_reducescatter_of_every_dtype_and_op():
    for dtype in DTYPES:
        everyone = inputs(dtype, (SIZE + 1, 3))
        for op in ops_for(dtype):
            assert_reduced(rr.reducescatter(everyone[RANK], op=op), own_share(everyone), op)


def test_grouped_reducescatter_of_any_shape():
    shapes = [(0,), (1,), (5, 0), (SIZE - 1, 7), (2 * SIZE + 1, 2, 3), (100_003, 2)]
    everyone = [inputs(np.dtype(np.float32), shape) for shape in shapes]
    results = rr.grouped_reducescatter([values[RANK] for values in everyone])
    for result, values in zip(results, everyone, strict=True):
        assert_reduced(result, own_share(values), rr.Average)


def test_grouped_allgather():
    def parts(rank):
        return [np.full((rank, 2), rank), np.full(40_000 * (SIZE - rank), rank, np.int8)]

    joined = [np.concatenate(same) for same in zip(*map(parts, range(SIZE)), strict=True)]
    assert all(map(np.array_equal, rr.grouped_allgather(parts(RANK)), joined))


@pytest.mark.parametrize("rows", [0, 1, 30_001])
def test_alltoall_with_splits(rows):
    def block(source, target):
        count = rows * ((source + 2 * target) % 3)
        return np.arange(2 * count).reshape(count, 2) + 10 * source + target

    sent = [block(RANK, target) for target in range(SIZE)]
    expected = [block(source, RANK) for source in range(SIZE)]
    splits = np.array(list(map(len, sent)), np.int32)
    received, received_splits = rr.alltoall(np.asfortranarray(np.concatenate(sent)), splits)
    assert np.array_equal(received, np.concatenate(expected))
    assert received_splits.tolist() == list(map(len, expected))


def test_alltoall_divides_each_ranks_rows_evenly():
    received = rr.alltoall(np.repeat(np.arange(SIZE) + 10 * RANK, RANK + 1))
    assert received.tolist() == [RANK + 10 * s for s in range(SIZE) for _ in range(s + 1)]


@several_ranks
def test_alltoall_of_rows_that_do_not_divide():
    with pytest.raises(ValueError if RANK == 1 else rr.MismatchError, match="not an even multiple"):
        rr.alltoall(np.ones(SIZE + (RANK == 1)))


def test_results_that_are_kept_are_not_reused():
    kept = []
    for value in range(6):
        kept.append(rr.allgather(np.full(100_000, value)))
        rr.allgather(np.full(100_000, -1))
    assert [set(result[::999]) for result in kept] == [{value} for value in range(6)]


def test_scale_factors():
    options = {"op": rr.Sum, "prescale_factor": 0.5, "postscale_factor": 3}
    own = np.full(SIZE, RANK + 1, np.float32)
    assert rr.reducescatter(own, **options).tolist() == [1.5 * TOTAL]
    assert rr.allreduce(RANK + 1, **options) == 1.5 * TOTAL
    assert rr.allreduce(own, op=rr.Max, prescale_factor=-1)[0] == -1
    assert (own == RANK + 1).all()
    assert rr.allreduce_(own, **options) is own
    assert (own == 1.5 * TOTAL).all()


@only_on(2)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scaling_halves_does_not_overflow_on_the_way(dtype):
    own = np.array([57344], dtype)
    result = rr.allreduce(own, op=rr.Sum, prescale_factor=4, postscale_factor=1 / 8)
    assert result.tobytes() == own.tobytes()


@only_on(2)
@pytest.mark.parametrize(
    ("compression", "wire"), [(rr.Compression.fp16, np.float16), (rr.Compression.bf16, bfloat16)]
)
def test_compression_rounds_floats_as_numpy_does_and_nothing_else(compression, wire):
    bits = np.random.default_rng(0).integers(0, 2**32, 100_001, np.uint32)
    tensors = [bits.view(np.float32), np.array([1 / 3]), bits]
    with np.errstate(all="ignore"):
        expected = [tensor.astype(wire).astype(tensor.dtype) for tensor in tensors[:2]] + [bits]
        results = rr.grouped_allreduce(tensors, op=rr.Max, compression=compression)
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == wanted.dtype
            assert np.array_equal(result, wanted, equal_nan=True)


def test_compressed_gradients():
    w, optimizer = one_weight(compression=rr.Compression.fp16)
    optimizer.step([1 / 3])
    assert w == -np.float32(np.float16(1 / 3))


def test_a_compressor_of_ones_own():
    class Tenths:
        def compress(self, tensor):
            return np.rint(tensor * 10).astype(np.int16), "context"

        def decompress(self, tensor, context):
            assert context == "context"
            return tensor / 10

    assert rr.allreduce_(np.array([0.52]), op=rr.Sum, compression=Tenths()) == SIZE / 2
