import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest

import ringreduce as rr

import on_device
from gpu_support import DTYPES, FLOATS, HALVES, LARGE, full, gpu, host, seeing_nccl
from support import (
    RANK,
    SIZE,
    assert_reduced,
    assert_same_bits_everywhere,
    for_all,
    inputs,
    ops_for,
)

OPS = [rr.Sum, rr.Average, rr.Min, rr.Max, rr.Product]
BEYOND_WIDENING = 20_011


def own_rows(array):
    return np.array_split(array, SIZE, axis=1)[RANK]


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_fused(op):
    everyone = [inputs(dtype, (7, 3)) for dtype in DTYPES * 2 if op in ops_for(dtype)]
    tensors = [gpu(each[RANK]) for each in everyone]
    whole, shares = rr.grouped_allreduce(tensors, op=op), rr.grouped_reducescatter(tensors, op=op)
    for each, tensor, result, share in zip(everyone, tensors, whole, shares, strict=True):
        assert_reduced(host(result), each, op)
        assert_reduced(host(share), own_rows(each), op)
        assert host(tensor).tobytes() == each[RANK].tobytes()
    assert_same_bits_everywhere(*map(host, whole))


@pytest.mark.parametrize("op", OPS)
def test_every_dtype_alone(op):
    for dtype in (dtype for dtype in DTYPES if op in ops_for(dtype)):
        everyone = inputs(dtype, BEYOND_WIDENING * SIZE)
        own = gpu(everyone[RANK])
        result, share = rr.allreduce(own, op=op), rr.reducescatter(own, op=op)
        assert_reduced(host(result), everyone, op)
        assert_reduced(host(share), own_rows(everyone), op)
        if result.dtype == dtype:
            assert rr.allreduce_(own, op=op) is own
            assert_reduced(host(own), everyone, op)


def test_any_mixture_of_calls_in_flight():
    tensor = st.tuples(
        st.sampled_from(DTYPES),
        st.sampled_from(
            [(0,), (1,), (SIZE, 2), (5, 0), (9, 3), (8191,), (8193, 2), (SIZE * 9000,)]
        ),
        st.integers(0, 3),  # elements by which it is out of alignment
    )
    call = st.tuples(st.lists(tensor, min_size=1, max_size=4), st.sampled_from(OPS), st.booleans())

    def shifted(array, by):
        padded = gpu(np.concatenate([np.zeros((by, *array.shape[1:]), array.dtype), array]))
        return padded[by:]

    def check(calls):
        started = []
        for index, (tensors, op, scatter) in enumerate(calls):
            tensors = [each for each in tensors if op in ops_for(each[0])]
            everyone = [inputs(dtype, shape, seed=index) for dtype, shape, _ in tensors]
            own = [
                shifted(each[RANK], by) for each, (*_, by) in zip(everyone, tensors, strict=True)
            ]
            start = rr.grouped_reducescatter_async if scatter else rr.grouped_allreduce_async
            started.append(
                (start(own, op=op), list(map(own_rows, everyone)) if scatter else everyone, op)
            )
        results = [rr.synchronize(handle) for handle, *_ in started]
        for arrays, (_, everyone, op) in zip(results, started, strict=True):
            for array, each in zip(arrays, everyone, strict=True):
                assert_reduced(host(array), each, op)

    for_all(st.lists(call, min_size=1, max_size=4), check, examples=25)


def test_scalars_and_empty_arrays():
    results = rr.grouped_allreduce([full((), RANK), full(0, 1), full((2, 0), 1)], op=rr.Max)
    assert [host(each).shape for each in results] == [(), (0,), (2, 0)]
    assert host(results[0]) == SIZE - 1
    assert host(rr.allreduce_(full(0, 1))).shape == (0,)


@pytest.mark.parametrize("length", [37, LARGE])
def test_an_average_divides(length):
    everyone = np.random.default_rng(0).integers(0, 1000, (SIZE, length)).astype(np.float32)
    expected = everyone.sum(axis=0) / np.float32(SIZE)
    assert np.array_equal(host(rr.allreduce_(gpu(everyone[RANK]))), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("length", [2, BEYOND_WIDENING])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_averages_do_not_overflow(dtype, length, fused):
    limits = ml_dtypes.finfo(dtype)
    own = np.resize(np.array([limits.max, limits.min], dtype), length)
    for result in rr.grouped_allreduce_([gpu(own) for _ in range(1 + fused)]):
        ratios = host(result).astype(np.float64) / own.astype(np.float64)
        np.testing.assert_allclose(ratios, 1, rtol=0 if length == 2 else SIZE * float(limits.eps))


def test_short_halves_are_rounded_once():
    extremes = np.array([60000, 2.0**-24], np.float16)
    assert host(rr.allreduce(gpu(extremes))).tobytes() == extremes.tobytes()
    total = rr.allreduce(full(3, 2048 if RANK == 0 else 1, np.float16), op=rr.Sum)
    assert (host(total) == np.float16(2048 + SIZE - 1)).all()


@pytest.mark.parametrize("op", OPS)
def test_nan_spreads_and_infinities_keep_their_order(op):
    for dtype in FLOATS:
        everyone = np.ones((SIZE, SIZE + 2), dtype)
        np.fill_diagonal(everyone, [np.nan, -np.nan])
        everyone[0, -2:] = np.inf, -np.inf
        result = host(rr.allreduce(gpu(everyone[RANK]), op=op))
        assert np.isnan(result[:SIZE].astype(float)).all()
        assert_reduced(result[SIZE:], everyone[:, SIZE:], op)


@pytest.mark.parametrize("length", [5, BEYOND_WIDENING])
@pytest.mark.parametrize("compression", ["none", "fp16", "bf16"])
@pytest.mark.parametrize("op", [rr.Average, rr.Sum, rr.Min])
def test_scales_and_compression_give_what_the_cpu_gives(op, compression, length):
    own = [inputs(np.dtype(name), length)[RANK] for name in ("f2", "f4", "f8")]
    own.append(np.arange(length, dtype=np.int32) % 8 * 4)
    options = {"op": op, "prescale_factor": 0.5, "postscale_factor": -4}
    expected = rr.grouped_allreduce(own, **options)
    options["compression"] = getattr(rr.Compression, compression)
    fused = rr.grouped_allreduce(list(map(gpu, own)), **options)
    alone = [rr.allreduce(gpu(each), **options) for each in own]
    for result, each in zip(fused + alone, expected * 2, strict=True):
        assert result.dtype == each.dtype
        np.testing.assert_allclose(host(result), each, rtol=1e-6)


def test_a_compressor_of_the_users_gets_gpu_arrays():
    class Halved:
        def compress(self, tensor):
            assert host(tensor).tolist() == [12, 12]
            return (tensor / 2).astype(np.float16), tensor.dtype

        def decompress(self, tensor, dtype):
            return tensor.astype(dtype) * 2

    tensor = full(2, 4)
    options = {"compression": Halved(), "prescale_factor": 3, "postscale_factor": 0.5}
    assert rr.allreduce_(tensor, op=rr.Sum, **options) is tensor
    assert host(tensor).tolist() == [6 * SIZE] * 2


def test_a_column_in_place_and_either_order():
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    own = gpu(matrix * (RANK + 1))
    rr.allreduce_(own[:, 0], op=rr.Sum)
    assert np.array_equal(host(own), matrix * [SIZE * (SIZE + 1) // 2, RANK + 1])
    either = gpu(matrix.T.copy()).T if RANK % 2 else gpu(matrix)
    assert np.array_equal(host(rr.allreduce(either)), matrix)


def test_overlapping_tensors_are_reduced_once():
    own = full(LARGE + 2, 1)
    rr.grouped_allreduce_([own, own[2:], own[:3]], op=rr.Sum)
    assert (host(own) == SIZE).all()


@seeing_nccl
def test_small_tensors_take_one_call_between_two_launches():
    calls, launches = on_device.double.nccl.calls, on_device.double.arrays.launches
    tensors = [full(1024, index) for index in range(200)]
    del calls[:], launches[:]
    rr.grouped_allreduce_(tensors, prescale_factor=2)
    assert [call[:3] for call in calls] == [("allReduce", 200 * 1024, "float32")]
    assert launches == ["convert"] * 2
    assert [host(tensor)[-1] for tensor in tensors] == list(range(0, 400, 2))


@seeing_nccl
@pytest.mark.parametrize("op", [rr.Sum, rr.Average])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_large_tensors_are_reduced_where_they_lie(dtype, op):
    calls, launches = on_device.double.nccl.calls, on_device.double.arrays.launches
    tensors = [full(2 * LARGE, 1, dtype) for _ in range(2)]
    del calls[:], launches[:]
    rr.grouped_allreduce_(tensors, op=op)
    # From three ranks, a switch could add for them, but not average.
    nccl, is_scaled = on_device.double.nccl, op is rr.Average and SIZE > 2
    code = nccl.SUM if op is rr.Sum or is_scaled else nccl.AVERAGE
    assert calls == [("allReduce", 2 * LARGE, dtype, t.data.ptr, t.data.ptr, code) for t in tensors]
    assert bool(launches) == is_scaled
    assert (host(tensors[1]) == (SIZE if op is rr.Sum else 1)).all()


@seeing_nccl
def test_compression_halves_what_travels():
    rr.allreduce(full(BEYOND_WIDENING, 1), compression=rr.Compression.bf16)
    assert on_device.double.nccl.calls[-1][1:3] == (BEYOND_WIDENING, "bfloat16")
