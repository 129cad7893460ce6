"""More bytes than a 32-bit count holds."""

import numpy as np

import ringreduce as rr

from support import RANK, only_on

BYTES = 2**31 + 8
PERIOD = 251


def repeats(array, pattern):
    block = np.tile(pattern, 2**14)
    pieces = (array[start : start + len(block)] for start in range(0, len(array), len(block)))
    return all(np.array_equal(piece, block[: len(piece)]) for piece in pieces)


@only_on(2)
def test_all_of_it_arrives():
    pattern = np.arange(PERIOD, dtype=np.uint8)
    array = np.tile(pattern * (RANK == 1), BYTES // PERIOD + 1)[:BYTES]
    rr.broadcast_(array, root_rank=1)
    assert repeats(array, pattern)
    array += RANK
    rr.allreduce_(array, op=rr.Sum)
    assert repeats(array, pattern * 2 + 1)


@only_on(2)
def test_a_block_that_is_copied_past_the_cache():
    pattern = np.arange(PERIOD, dtype=np.uint8)
    assert repeats(rr.allgather(np.tile(pattern, 2**18 + 1)), pattern)
