"""Broadcast, allgather, barrier and the object forms."""

import time

import numpy as np
import pytest

import ringreduce as rr

from support import COMM, DTYPES, RANK, SIZE, inputs, needs_mpi


@pytest.mark.parametrize("length", [0, 1, 500, 700_001])
def test_broadcast_from_every_root(length):
    for root in range(SIZE):
        own = np.arange(length, dtype=np.int32) + RANK
        assert np.array_equal(rr.broadcast(own, root), np.arange(length) + root)
        assert np.array_equal(own, np.arange(length) + RANK)
        assert rr.broadcast_(own, np.int64(root)) is own
        assert np.array_equal(own, np.arange(length) + root)


def test_every_dtype_travels():
    for dtype in DTYPES:
        everyone = inputs(dtype, (3, 2))
        copy, joined = rr.broadcast(everyone[RANK], SIZE - 1), rr.allgather(everyone[RANK])
        assert copy.dtype == joined.dtype == dtype
        assert np.array_equal(copy, everyone[-1])
        assert np.array_equal(joined, np.concatenate(everyone))


@pytest.mark.parametrize("rows", [0, 1, 40, 50_001])
def test_allgather_of_uneven_rows(rows):
    def part(rank):
        return np.arange(rows * rank * 3, dtype=np.int32).reshape(-1, 3) + rank

    joined = rr.allgather(part(RANK))
    assert np.array_equal(joined, np.concatenate([part(rank) for rank in range(SIZE)]))
    assert joined.flags.writeable


def test_allgather_of_scalars_and_of_empty_rows():
    assert rr.allgather(RANK).tolist() == list(range(SIZE))
    assert rr.allgather(np.empty((2, 0))).shape == (2 * SIZE, 0)


def test_barrier_waits_for_the_last_rank():
    if RANK == SIZE - 1:
        time.sleep(0.2)
    arrived = time.monotonic()
    rr.barrier()
    assert time.monotonic() >= max(COMM.allgather(arrived))


@pytest.mark.parametrize("length", [1, 300_000])
def test_objects(length):
    def made_by(rank):
        return {"rank": rank, "text": "é" * (length + rank)}

    assert rr.allgather_object(made_by(RANK)) == [made_by(rank) for rank in range(SIZE)]
    assert rr.broadcast_object(made_by(RANK), SIZE - 1) == made_by(SIZE - 1)


def test_only_the_roots_object_is_looked_at():
    array = rr.broadcast_object(np.arange(3) if RANK == 0 else (n for n in ()))
    array += 1
    assert array.tolist() == [1, 2, 3]


@needs_mpi
def test_rank_queries():
    from mpi4py import MPI

    assert (rr.rank(), rr.size()) == (COMM.rank, COMM.size)
    host = COMM.Split_type(MPI.COMM_TYPE_SHARED)
    across = COMM.Split(host.rank)
    assert (rr.local_rank(), rr.local_size()) == (host.rank, host.size)
    assert (rr.cross_rank(), rr.cross_size()) == (across.rank, across.size)
