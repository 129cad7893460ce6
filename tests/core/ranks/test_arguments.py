"""Layouts, containers and scalars that are accepted, and arguments that are refused."""

import array
import re
import threading

import numpy as np
import pytest

import ringreduce as rr

from support import RANK, SIZE, assert_job_still_works

TOTAL = SIZE * (SIZE + 1) // 2


def test_one_column_in_place():
    matrix = np.array([[1, 2], [3, 4]], np.float32) * (RANK + 1)
    rr.allreduce_(matrix[:, 0], op=rr.Sum)
    assert matrix.tolist() == [[TOTAL, 2 * (RANK + 1)], [3 * TOTAL, 4 * (RANK + 1)]]


@pytest.mark.parametrize("other", [np.asfortranarray, lambda matrix: matrix.astype(">f4")])
def test_ranks_may_differ_in_layout(other):
    matrix = np.array([[1, 2], [3, 4]], np.float32)
    own = other(matrix) if RANK % 2 else matrix.copy()
    assert np.array_equal(rr.allreduce(own), matrix)
    assert np.array_equal(rr.allgather(own), np.tile(matrix, (SIZE, 1)))
    assert np.array_equal(rr.broadcast_(own, SIZE - 1), matrix)
    assert np.array_equal(rr.allreduce_(own), matrix)


def test_unaligned_and_read_only_inputs():
    unaligned = np.zeros(80_001, np.uint8)[1:].view(np.float64)
    unaligned[:] = RANK + 1
    assert (rr.allreduce_(unaligned, op=rr.Sum) == TOTAL).all()
    assert (rr.allreduce(np.broadcast_to(RANK + 1, (3, 4)), op=rr.Sum) == TOTAL).all()


def test_overlapping_tensors_are_each_reduced_once():
    own = np.full(600_000, RANK + 1, np.float32)
    rr.grouped_allreduce_([own, own[1000:], own, own[:0]], op=rr.Sum)
    assert (own == TOTAL).all()


def test_scalars_keep_their_type():
    for own in (RANK + 1, RANK + 1.0, complex(RANK + 1), np.float32(RANK + 1), np.array(RANK + 1)):
        result = rr.allreduce(own, op=rr.Sum)
        assert (type(result), result) == (type(own), TOTAL)
    assert rr.allreduce(RANK) == (SIZE - 1) / 2
    assert rr.allreduce(RANK == 0, op=rr.Max) is True
    assert rr.broadcast(RANK + 0.5, 0) == 0.5


def test_other_containers():
    class Exported:
        def __init__(self, values):
            self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    assert rr.allreduce([RANK + 1, 0], op=rr.Sum).tolist() == [TOTAL, 0]
    assert rr.allreduce(Exported(np.array([RANK + 1])), op=rr.Sum).tolist() == [TOTAL]
    assert rr.allreduce_(array.array("d", [RANK + 1]), op=rr.Sum).tolist() == [TOTAL]
    assert rr.grouped_allreduce([]) == rr.grouped_allreduce_(()) == []


def test_names_match_in_any_order_across_threads():
    results = {}

    def reduce(number):
        results[number] = rr.allreduce(np.full(5000, number), op=rr.Sum, name=f"número {number}")

    threads = [threading.Thread(target=reduce, args=[(RANK + n) % 4]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert {n: set(result) for n, result in results.items()} == {n: {n * SIZE} for n in range(4)}


class OnRocm:
    def __dlpack_device__(self):
        return 10, 0


ONES = np.ones(3, np.float32)
READ_ONLY = np.frombuffer(ONES.tobytes(), np.float32)
REFUSED = [
    (lambda: rr.allreduce_(READ_ONLY), ValueError, "read-only"),
    (lambda: rr.broadcast_(READ_ONLY, 0), ValueError, "read-only"),
    (lambda: rr.grouped_allreduce_([ONES, READ_ONLY]), ValueError, "tensor 1 is read-only"),
    (lambda: rr.allreduce(np.array([None])), TypeError, "dtype object"),
    (lambda: rr.allreduce(np.array(["a"])), TypeError, "dtype <U1"),
    (lambda: rr.allgather(np.array(["a"])), TypeError, "allgather_object"),
    (lambda: rr.broadcast({"a": 1}, 0), TypeError, "broadcast_object"),
    (lambda: rr.allreduce(np.ma.array([1.0])), TypeError, "masked"),
    (lambda: rr.allreduce(OnRocm()), TypeError, "neither in host memory nor on a CUDA GPU"),
    (lambda: rr.allreduce_(np.arange(3)), TypeError, "cannot hold an average"),
    (lambda: rr.allreduce_(1.0), TypeError, "cannot be changed in place"),
    (lambda: rr.allreduce_(np.float32(1)), TypeError, "cannot be changed in place"),
    (lambda: rr.allreduce_([1.0]), TypeError, "cannot be changed in place"),
    (lambda: rr.allreduce(np.ones(1, bool), op=rr.Sum), TypeError, "only the ops Min and Max"),
    (lambda: rr.allreduce(np.ones(1, complex), op=rr.Max), TypeError, "Average and Sum"),
    (lambda: rr.allreduce(ONES, op="sum"), ValueError, "op must be one of"),
    (lambda: rr.allreduce(ONES, op=6), ValueError, "op must be one of"),
    (lambda: rr.allreduce(ONES, name=3), TypeError, "name must be a str"),
    (lambda: rr.grouped_allreduce(ONES), TypeError, "must be a list"),
    (lambda: rr.broadcast(ONES, SIZE), ValueError, f"invalid root rank {SIZE}"),
    (lambda: rr.broadcast(ONES, -1), ValueError, "root_rank must be at least 0"),
    (lambda: rr.broadcast(ONES, None), TypeError, "root_rank must be an integer"),
    (lambda: rr.allreduce(ONES, name="é" * 2049), ValueError, "limit of 4096 bytes"),
    (lambda: rr.allreduce(ONES, prescale_factor=np.inf), ValueError, "must be finite"),
    (lambda: rr.allreduce(ONES, compression=None), TypeError, "compression must be"),
    (lambda: rr.allreduce(ONES, process_set=[0]), TypeError, "must be a ProcessSet"),
    (lambda: rr.allreduce_(np.arange(3), op=rr.Sum, postscale_factor=2), TypeError, "scaled"),
    (lambda: rr.allreduce(True, op=rr.Max, postscale_factor=2), TypeError, "cannot be scaled"),
    (lambda: rr.reducescatter(np.array(1.0)), ValueError, "a scalar has none"),
    (lambda: rr.alltoall(1.0), ValueError, "a scalar has none"),
    (lambda: rr.alltoall(ONES, [4] + [0] * (SIZE - 1)), ValueError, "Sum of splits is 4"),
    (lambda: rr.alltoall(ONES, [3] + [0] * SIZE), ValueError, "one for each"),
    (lambda: rr.alltoall(ONES, [-1] * SIZE), ValueError, "splits must be at least 0"),
    (lambda: rr.alltoall(ONES, [3.0] * SIZE), TypeError, "splits must be an integer"),
    (lambda: rr.synchronize(3), TypeError, "handle must be"),
    (lambda: rr.poll(None), TypeError, "handle must be"),
    (lambda: rr.allgather_object(n for n in ()), TypeError, "cannot be pickled"),
]


@pytest.mark.parametrize(("call", "error", "cause"), REFUSED)
def test_refused_on_all_ranks(call, error, cause):
    with pytest.raises(error, match=re.escape(cause)):
        call()
    assert ONES.tolist() == [1, 1, 1]
    assert_job_still_works()
