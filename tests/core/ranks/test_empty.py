"""Arrays in shared memory."""

import os
from pathlib import Path

import numpy as np
import pytest

import ringreduce as rr

from support import (
    DTYPES,
    RANK,
    SHARED_MEMORY,
    SIZE,
    assert_job_still_works,
    notices,
    ops_for,
    several_ranks,
)

shared = pytest.mark.skipif(not SHARED_MEMORY or SIZE == 1, reason="needs shared memory")
LENGTH = 70_001


def mappings():
    return Path("/proc/self/maps").read_text().count("/dev/shm/ringreduce-")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_gives_the_bits_of_an_ordinary_array(dtype):
    array, rng = rr.empty((LENGTH, 2), dtype), np.random.default_rng(RANK)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, (LENGTH, 2), dtype)
    for op in ops_for(dtype):
        if op is not rr.Average or dtype.kind not in "iu":
            array[...] = rng.uniform(0, 3, array.shape)
            expected = rr.allreduce(array, op=op)
            assert rr.allreduce_(array, op=op) is array
            assert np.array_equal(array, expected)


@pytest.mark.parametrize(
    "choose",
    [
        lambda a, b: [a[3:30_000], b, a[30_000:30_001], a[40_000:]],
        lambda a, b: [a[RANK : RANK + 9000]],
        lambda a, b: [b if RANK else a],
        lambda a, b: [a.copy() if RANK else a],
        lambda a, b: [a, b.copy()],
        lambda a, b: [a[::2]],
    ],
)
def test_views_and_mixtures(choose):
    ours, plain = [rr.empty(LENGTH), rr.empty(LENGTH)], [np.empty(LENGTH), np.empty(LENGTH)]
    results = []
    for arrays in (ours, plain):
        for index, array in enumerate(arrays):
            array[...] = np.random.default_rng([RANK, index]).normal(size=LENGTH)
        handles = [rr.allreduce_async_(each) for each in choose(*arrays)]
        results.append(np.concatenate([*map(rr.synchronize, handles), *arrays]))
        results.append(np.concatenate([*rr.grouped_allreduce_(choose(*arrays)), *arrays]))
    assert np.array_equal(results[:2], results[2:])


@several_ranks
def test_beside_a_rank_that_has_joined():
    array = rr.empty(LENGTH)
    array[...] = 1
    if RANK:
        assert (rr.allreduce_(array, op=rr.Sum) == SIZE - 1).all()
    rr.join()
    assert RANK or (array == 1).all()


@shared
def test_its_memory_goes_with_its_last_view():
    before, view = mappings(), rr.empty(LENGTH)[5:]
    assert mappings() == before + 1
    del view
    assert mappings() == before


@shared
def test_without_room_it_is_an_ordinary_array(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    if RANK == 1:
        monkeypatch.setattr(os, "posix_fallocate", full)
    with notices() as logged:
        assert rr.empty(LENGTH).flags.owndata
    (notice,) = logged
    assert notice.startswith("rank 1 on")
    assert "(No space left on device), so empty() gives an ordinary array" in notice


@shared
def test_its_file_has_no_name_left_when_it_takes_memory(monkeypatch):
    names, reserve = [], os.posix_fallocate

    def spy(fd, *place):
        names.append(os.fstat(fd).st_nlink)
        reserve(fd, *place)

    monkeypatch.setattr(os, "posix_fallocate", spy)
    rr.empty(LENGTH)
    assert names == [0]


def test_the_other_byte_order():
    array = rr.empty(LENGTH, np.dtype(np.float32).newbyteorder())
    array[...] = 1
    assert (rr.allreduce_(array, op=rr.Sum) == SIZE).all()


def test_odd_shapes_and_mistakes():
    assert [rr.empty(shape).shape for shape in (0, (), [2, 0])] == [(0,), (), (2, 0)]
    for arguments, error in [((3, object), TypeError), ((-1,), ValueError), (("3",), TypeError)]:
        with pytest.raises(error):
            rr.empty(*arguments)
    with pytest.raises(TypeError, match="shape"):
        rr.empty(None)
    if SIZE > 1:
        with pytest.raises(rr.MismatchError, match=r"empty of float64 \(2,\)"):
            rr.empty(1 + RANK)
    assert_job_still_works()
