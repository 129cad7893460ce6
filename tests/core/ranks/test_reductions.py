import ctypes
import os
import platform

import ml_dtypes
import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.groups.world import world

from support import (
    DTYPES,
    FLOATS,
    HALVES,
    RANK,
    SHARED_MEMORY,
    SIZE,
    assert_reduced,
    assert_same_bits_everywhere,
    inputs,
    only_on,
    ops_for,
    several_ranks,
)

# The first travels with its signature, the second round the ring.
BOTH_PATHS = pytest.mark.parametrize("length", [37, 20_011])


@several_ranks
def test_the_job_uses_the_link_under_test():
    assert world().link == os.environ.get("EXPECTED_LINK", world().link)
    assert (world().link == "shared memory") == SHARED_MEMORY


def test_every_dtype_and_op():
    for dtype in DTYPES:
        for length in (37, 9_001):
            everyone = inputs(dtype, length)
            for op in ops_for(dtype):
                own = everyone[RANK].copy()
                result = rr.allreduce(own, op=op)
                assert_reduced(result, everyone, op)
                assert own.tobytes() == everyone[RANK].tobytes()
                if result.dtype == dtype:
                    assert rr.allreduce_(own, op=op) is own
                    assert_reduced(own, everyone, op)
                if SIZE > 1:  # alone, long double keeps its input's padding
                    assert_same_bits_everywhere(result)


def test_lengths_around_every_boundary():
    packets = [SIZE * (kib << 8) for kib in (128, 256)]
    lengths = [0, 1, 3, SIZE - 1, SIZE + 1, 512, 513, 2048, 2049, 5 * packets[1] + 1]
    for length in lengths + [packet + offset for packet in packets for offset in (-1, 0, 1)]:
        own = np.arange(length, dtype=np.int32) * (RANK + 1)
        rr.allreduce_(own, op=rr.Sum)
        assert np.array_equal(own, np.arange(length) * (SIZE * (SIZE + 1) // 2))


@pytest.mark.parametrize("length", [0, 1, 3])
def test_fewer_elements_than_ranks(length):
    assert rr.allreduce(np.ones(length, np.float32), op=rr.Sum).tolist() == [SIZE] * length


@pytest.mark.parametrize("repeats", [1, 10_000])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_averages_neither_overflow_nor_underflow(dtype, repeats):
    limits = ml_dtypes.finfo(dtype)
    extremes = [60000, 2.0**-24, limits.max, limits.min, limits.smallest_subnormal]
    own = np.tile(np.array(extremes, dtype), repeats)
    assert rr.allreduce(own).tobytes() == own.tobytes()


@BOTH_PATHS
@pytest.mark.skipif(not SHARED_MEMORY, reason="over a network, 16 bits travel")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_sums_are_rounded_once(dtype, length):
    # Each 1 would be lost on its own next to this.
    large = 2 / float(ml_dtypes.finfo(dtype).eps)
    own = np.full(length, large if RANK == 0 else 1, dtype)
    expected = np.float32(large + SIZE - 1).astype(dtype)
    assert (rr.allreduce(own, op=rr.Sum) == expected).all()


@BOTH_PATHS
def test_an_average_divides(length):
    everyone = np.random.default_rng(0).integers(0, 1000, (SIZE, length)).astype(np.float32)
    assert np.array_equal(rr.allreduce(everyone[RANK]), everyone.sum(axis=0) / np.float32(SIZE))


@BOTH_PATHS
@several_ranks
def test_nan_spreads_with_the_same_bits(length):
    for dtype in FLOATS:
        own = np.ones(length, dtype)
        own[RANK] = -np.nan if RANK % 2 else np.nan
        for op in ops_for(dtype):
            result = rr.allreduce(own, op=op)
            assert np.isnan(result).tolist() == [True] * SIZE + [False] * (length - SIZE)
            assert_same_bits_everywhere(result)


@pytest.mark.parametrize("op", [rr.Sum, rr.Average])
def test_fusion_does_not_change_a_bit(op):
    rng = np.random.default_rng(RANK)
    tensors = [
        rng.choice([1e4, 1, -1e4, 0.1], length).astype(dtype)
        for length in (0, 1, 7, 100, 3000, 70_001)
        for dtype in [*HALVES, np.float32, np.complex128]
    ]
    tensors.append(rng.choice([1e8, 1, -1e8], 50).astype(np.float32))
    alone = [rr.allreduce(tensor, op=op).tobytes() for tensor in tensors]
    assert [result.tobytes() for result in rr.grouped_allreduce(tensors, op=op)] == alone
    reversed_in_place = rr.grouped_allreduce_(tensors[::-1], op=op)
    assert [tensor.tobytes() for tensor in tensors] == alone
    assert reversed_in_place[0] is tensors[-1]


@only_on(2)
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the x86 control word")
def test_one_rank_flushing_subnormals_changes_nothing():
    own = np.full(8, 1e-45, np.float32)
    libm = ctypes.CDLL("libm.so.6")
    before = (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    flushing = (ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040)
    libm.fesetenv(flushing if RANK == 1 else before)
    try:
        flushes = (own + own).view(np.uint32)[0] == 0
        result = rr.allreduce(own, op=rr.Sum)
    finally:
        libm.fesetenv(before)
    assert flushes == (RANK == 1)
    assert result.view(np.uint32).tolist() == [2] * 8


@pytest.mark.parametrize("call", [rr.grouped_allreduce, rr.grouped_allreduce_])
def test_packets_that_are_loaded_again_from_another_tensor(call):
    packet = 256 << 10
    shares = [(np.float32, 2 * packet), (np.float16, packet + 2), (np.int64, 3 * packet - 8)]
    shares = [*shares, (np.float64, packet), (np.int8, 3 * packet)]
    everyone = [inputs(np.dtype(t), SIZE * size // t().itemsize, size) for t, size in shares]
    results = call([each[RANK].copy() for each in everyone], op=rr.Sum)
    for result, each in zip(results, everyone, strict=True):
        assert_reduced(result, each, rr.Sum)
