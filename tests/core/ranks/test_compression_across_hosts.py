"""Across hosts the engine converts float32 itself, a wave at a time. That must change no bit."""

import numpy as np
import pytest

import ringreduce as rr

from support import HALVES, ONE_HOST, RANK, SIZE, assert_same_bits_everywhere

pytestmark = pytest.mark.skipif(ONE_HOST, reason="needs several hosts")
CASTS = dict(zip(HALVES, [rr.Compression.fp16, rr.Compression.bf16], strict=True))


@pytest.mark.parametrize("op", [rr.Average, rr.Sum])
@pytest.mark.parametrize("half", HALVES, ids=str)
def test_it_equals_converting_first(half, op):
    rng = np.random.default_rng(RANK)
    tensors = [rng.random(length, np.float32) for length in (3, 7_000_001, 0, 50)]
    tensors += [rng.random(9), np.float32(RANK) * np.ones((4, 6), np.float32)[:, ::2]]
    expected = [rr.allreduce(each.astype(half), op=op).astype(each.dtype) for each in tensors]
    for call in (rr.grouped_allreduce, rr.grouped_allreduce_):
        results = call(tensors, op=op, compression=CASTS[half])
        assert [each.tobytes() for each in results] == [each.tobytes() for each in expected]
    assert results[1] is tensors[1]
    assert_same_bits_everywhere(results[1][::1000])


def test_scales_and_a_joined_rank():
    if RANK != 1:
        options = {"prescale_factor": 0.25, "postscale_factor": 8, "op": rr.Sum}
        ones = np.ones(100_000, np.float32)
        result = rr.allreduce(ones, compression=rr.Compression.fp16, **options)
        assert (result == 2 * (SIZE - 1)).all()
    rr.join()
