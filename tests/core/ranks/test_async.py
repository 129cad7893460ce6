import ctypes
import gc
import time
import weakref

import numpy as np
import pytest

import ringreduce as rr

from support import COMM, RANK, SIZE, assert_job_still_works, only_on, several_ranks

TOTAL = SIZE * (SIZE + 1) // 2


def own(length=5):
    return np.full(length, RANK + 1.0)


def test_every_form_in_any_order():
    in_place = [own(), own(), own(), own(10)[::2]]
    starts = {
        "a": lambda name: rr.allreduce_async(own(), op=rr.Sum, name=name),
        "b": lambda name: rr.allreduce_async_(in_place[0], op=rr.Sum, name=name),
        "c": lambda name: rr.grouped_allreduce_async([own()], op=rr.Max, name=name),
        "d": lambda name: rr.grouped_allreduce_async_(in_place[2:], op=rr.Sum, name=name),
        "e": lambda name: rr.broadcast_async(own(), 0, name=name),
        "f": lambda name: rr.broadcast_async_(in_place[1], SIZE - 1, name=name),
        "g": lambda name: rr.allgather_async(RANK, name=name),
        "h": lambda name: rr.grouped_allgather_async([[RANK], [RANK]], name=name),
        "i": lambda name: rr.reducescatter_async(own(SIZE), op=rr.Sum, name=name),
        "j": lambda name: rr.grouped_reducescatter_async([own(SIZE)], op=rr.Min, name=name),
        "k": lambda name: rr.alltoall_async(own(SIZE), name=name),
    }
    handles = {n: starts[n](n) for n in np.random.default_rng(RANK).permutation(list(starts))}
    assert_job_still_works()
    results = {name: rr.synchronize(handle) for name, handle in handles.items()}
    ranks = list(range(SIZE))
    assert {name: np.array(result).tolist() for name, result in results.items()} == {
        "a": [TOTAL] * 5,
        "b": [TOTAL] * 5,
        "c": [[SIZE] * 5],
        "d": [[TOTAL] * 5] * 2,
        "e": [1] * 5,
        "f": [SIZE] * 5,
        "g": ranks,
        "h": [ranks, ranks],
        "i": [TOTAL],
        "j": [[1]],
        "k": [rank + 1 for rank in ranks],
    }
    assert [array[0] for array in in_place] == [TOTAL, SIZE, TOTAL, TOTAL]
    in_place[3][:] = 0
    assert all(rr.synchronize(handles[name]) is results[name] for name in handles)
    assert in_place[3][0] == 0


@several_ranks
def test_poll_is_false_until_the_last_rank_has_called():
    if RANK != 0:
        handle = rr.allreduce_async(own(), op=rr.Sum)
        assert not rr.poll(handle)
    COMM.Barrier()
    if RANK == 0:
        handle = rr.allreduce_async(own(), op=rr.Sum)
    while not rr.poll(handle):
        time.sleep(0.001)
    assert rr.synchronize(handle)[0] == TOTAL


def test_progress_while_the_caller_holds_the_gil():
    array = own(1_000_000)
    handle = rr.allreduce_async_(array, op=rr.Sum)
    sleep_holding_the_gil = ctypes.PyDLL("libc.so.6").usleep
    for _ in range(6000):
        if (array == TOTAL).all():
            break
        sleep_holding_the_gil(10_000)
    assert (array == TOTAL).all()
    rr.synchronize(handle)


def test_a_name_is_taken_until_it_is_synchronized_or_until_a_barrier():
    handle = rr.allreduce_async(own(), name="x")
    for call in (rr.allreduce_async, rr.allreduce):
        with pytest.raises(ValueError, match="'x' has the same name as another tensor"):
            call(own(), name="x")
    rr.allgather(own(), name="x")  # another kind
    rr.synchronize(handle)
    rr.allreduce_async(own(), name="x")
    rr.barrier()
    assert rr.allreduce(own(), op=rr.Sum, name="x")[0] == TOTAL


def test_a_dropped_handle_keeps_its_array_alive_only_until_the_end():
    array = own(1_000_000)
    alive = weakref.ref(array)
    rr.allreduce_async_(array)
    del array
    gc.collect()
    rr.barrier()
    assert alive() is None


def test_a_slow_call_does_not_keep_its_array():
    time.sleep(0.15 * (RANK == 1))
    alive = weakref.ref(rr.allreduce_(own()))
    assert alive() is None


@several_ranks
def test_a_mismatch_is_raised_by_synchronize_and_frees_the_name():
    handle = rr.allreduce_async(own(RANK + 1), name="x")
    for _ in range(2):
        with pytest.raises(rr.MismatchError, match="operation 'x'"):
            rr.synchronize(handle)
    assert rr.poll(handle)
    assert rr.allreduce(own(), op=rr.Sum, name="x")[0] == TOTAL


@only_on(2)
def test_the_limit_on_operations_in_flight():
    array = own(1)
    handles = [rr.allreduce_async(array, op=rr.Sum, name=str(n)) for n in range(250_000)]
    with pytest.raises(ValueError, match="250000 operations are in flight"):
        rr.allreduce_async(array)
    assert {rr.synchronize(handle)[0] for handle in handles} == {TOTAL}
    assert_job_still_works()
