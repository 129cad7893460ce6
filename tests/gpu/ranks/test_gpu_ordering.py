"""Each test fails if some wait is missing, or some memory is freed too early."""

import signal
import time

import cupy
import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.groups.world import world

import on_device
from gpu_support import LARGE, Foreign, full, gpu, host, new_stream
from support import COMM, RANK, SIZE, several_ranks

BOTH_PATHS = pytest.mark.parametrize("length", [5, LARGE])


def made_late(length, value):
    tensor = full(length, 0)
    on_device.keep_busy()
    tensor[...] = value
    return tensor


@BOTH_PATHS
def test_the_input_is_waited_for_and_so_is_the_result(length):
    with new_stream():
        result = rr.allreduce(made_late(length, 1), op=rr.Sum, postscale_factor=2)
        assert (host(result) == 2 * SIZE).all()


def test_the_input_may_be_overwritten_at_once():
    with new_stream():
        tensor = made_late(5, 1)
        result = rr.allreduce(tensor, op=rr.Sum)
        tensor[...] = -1
        assert (host(result) == SIZE).all()


def test_the_result_goes_to_the_stream_that_synchronizes():
    with new_stream():
        handle = rr.allreduce_async(made_late(5, 1), op=rr.Sum)
    with new_stream():
        assert (host(rr.synchronize(handle)) == SIZE).all()


def test_a_copy_is_written_back_before_its_stream_goes_on():
    with new_stream() as first:
        tensor = made_late(6, 1)
        handle = rr.allreduce_async_(tensor[::2], op=rr.Sum, prescale_factor=2)
    with new_stream():
        on_device.keep_busy(0.2)
        rr.synchronize(handle)
    with first:
        assert host(tensor).tolist() == [2 * SIZE, 1] * 3


def test_gathered_rows_get_memory_that_is_no_longer_in_use():
    with new_stream():
        handle = rr.allgather_async(full(100, RANK))
        made_late(100 * SIZE, -1)  # and freed at once, for the pool to hand out
        assert np.array_equal(host(rr.synchronize(handle)), np.repeat(range(SIZE), 100))


def test_the_tensors_of_a_dropped_handle_stay_alive():
    with new_stream():
        kept = full(5, 1)
        rr.grouped_allreduce_async_([made_late(5, 1), kept], op=rr.Sum, prescale_factor=2)
        rr.allreduce(full(1, 0))
        assert (host(kept) == 2 * SIZE).all()


def test_so_does_another_frameworks_that_is_being_copied():
    kept, dropped = full(5, 1), Foreign(np.ones((2, 3), np.float32, order="F"))
    dropped.read()
    if RANK == 0:
        rr.grouped_allreduce_async([dropped, kept], op=rr.Sum)
        del dropped
    else:
        assert (host(rr.grouped_allreduce([dropped, kept], op=rr.Sum)[0]) == SIZE).all()


@pytest.mark.parametrize("step", [1, 2])
def test_each_synchronize_orders_its_own_stream(step):
    with new_stream():
        tensor = made_late(6, 1)[::step]
        handle = rr.allreduce_async_(tensor, op=rr.Sum, prescale_factor=2)
    with new_stream():
        on_device.keep_busy(0.2)
        rr.synchronize(handle)
    with new_stream():
        assert (host(rr.synchronize(handle)) == 2 * SIZE).all()


@pytest.mark.parametrize("wait", ["barrier", "poll"])
def test_the_gpu_has_finished_after(wait):
    with new_stream():
        tensor = made_late(5, 1)
        handle = rr.allreduce_async_(tensor, op=rr.Sum, prescale_factor=2)
    if wait == "barrier":
        rr.barrier()
    while wait == "poll" and not rr.poll(handle):
        time.sleep(0.001)
    with new_stream():
        assert (host(tensor) == 2 * SIZE).all()


def test_a_call_does_not_wait_for_the_gpu():
    if on_device.ROUTE != "nccl":
        pytest.skip("copies to the host do wait")
    tensor = full(5, 1)
    rr.allreduce(tensor)
    with new_stream():
        on_device.keep_busy(1.5)
        handle = rr.allreduce_async(tensor)
        rr.synchronize(handle)
        assert not rr.poll(handle)


@pytest.mark.parametrize("strided", [False, True])
def test_another_frameworks_tensor_in_place(strided):
    tensor = Foreign(np.ones((2, 3), np.float32, order="F" if strided else "C"))
    assert rr.allreduce_(tensor, op=rr.Sum, prescale_factor=2) is tensor
    assert (tensor.read() == 2 * SIZE).all()


def test_another_frameworks_tensor_may_be_overwritten_at_once():
    tensor = Foreign(np.ones(3, np.float32))
    result = rr.allgather(tensor)
    tensor.fill(-1)
    assert host(result).tolist() == [1] * 3 * SIZE


@pytest.mark.parametrize("passes", [1, 2])
def test_training_another_frameworks_tensors(passes):
    w = Foreign(np.full(3, RANK, np.float32))
    rr.broadcast_parameters([w], SIZE - 1)
    assert (w.read() == SIZE - 1).all()
    opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), backward_passes_per_step=passes)
    for _ in range(passes):
        grad = Foreign(np.ones(3, np.float32))
        opt.step([grad])
        grad.fill(100)
    assert (w.read() == SIZE - 1 - passes).all()


@several_ranks
@pytest.mark.parametrize("foreign", [False, True])
def test_an_interrupted_call_goes_on_with_its_own_copy(foreign):
    def interrupt(*_):
        raise KeyboardInterrupt

    tensor = Foreign(np.ones(5, np.float32)) if foreign else made_late(5, 1)
    if RANK == 0:
        previous = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            rr.allreduce_(tensor, op=rr.Sum)
        signal.signal(signal.SIGALRM, previous)
        tensor.fill(-1) if foreign else tensor.__setitem__(..., -1)
    COMM.Barrier()
    if RANK != 0:
        rr.allreduce_(tensor, op=rr.Sum)
    rr.barrier()
    assert ((tensor.read() if foreign else host(tensor)) == (SIZE if RANK else -1)).all()


@pytest.mark.parametrize(("limit", "value"), [("_MOST_LAUNCHES", 8), ("_MOST_HELD_BYTES", 7 * 12)])
def test_the_host_cannot_run_far_ahead(limit, value, monkeypatch):
    monkeypatch.setattr(f"ringreduce.gpu.dispatcher.{limit}", value)
    tensor = gpu(np.ones(3, np.float32))
    on_device.keep_busy()
    for _ in range(40):
        rr.allreduce_(tensor, postscale_factor=-1)
        assert len(world().gpu._dispatcher.flight.launches) <= 8
    assert (host(tensor) == 1).all()


def test_operations_on_different_streams_keep_their_order():
    with new_stream():
        first = rr.allreduce(made_late(5, 1), op=rr.Sum)
        with new_stream():
            second = rr.synchronize(rr.allreduce_async(full(5, 2), op=rr.Sum))
            with new_stream():
                assert (host(rr.allreduce(full(5, 3), op=rr.Sum)) == 3 * SIZE).all()
            assert (host(second) == 2 * SIZE).all()
        assert (host(first) == SIZE).all()


@pytest.mark.parametrize("call", [rr.allreduce_async, rr.allgather_async, rr.reducescatter_async])
def test_results_survive_pool_churn(call):
    """Each round frees all that the round before has used, while the stream is far behind."""
    sums = []
    with new_stream():
        for value in range(1, 9):
            handle = call(made_late(16 * SIZE, value))
            full(16 * SIZE, -1), full(16 * SIZE * SIZE, -1)
            result = rr.synchronize(handle)
            on_device.keep_busy(0.01)
            sums.append(result.sum() / result.size)
            del handle, result
        assert list(map(float, sums)) == list(range(1, 9))


@pytest.mark.parametrize("is_async", [False, True])
def test_an_input_that_another_stream_has_made_may_be_dropped(is_async):
    rr.allreduce(tensor := full(5, 1))
    host(tensor)
    with new_stream():
        on_device.keep_busy()
        result = rr.synchronize(rr.allreduce_async(tensor)) if is_async else rr.allreduce(tensor)
        del tensor
        with cupy.cuda.Stream.null:
            host(full(5, -1))
        assert (host(result) == 1).all()
