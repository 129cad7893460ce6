"""What a collective does on the host: its thread, graph captures, memory and interruptions."""

import itertools
import sys
import threading
import time
from contextlib import contextmanager

import cupy
import numpy as np
import pytest

import ringreduce as rr

import on_device
from gpu_support import full, host, new_stream, seeing_nccl
from support import COMM, RANK, SIZE

over_nccl = pytest.mark.skipif(on_device.ROUTE != "nccl", reason="copies to the host do wait")

CALLS = {
    "allreduce": lambda tensor: rr.allreduce_(tensor, prescale_factor=2, postscale_factor=0.5),
    "broadcast": lambda tensor: rr.broadcast(tensor, 0),
    "allgather": rr.allgather,
    "reducescatter": rr.reducescatter,
    "alltoall": rr.alltoall,
}


@pytest.fixture(autouse=True)
def _connected():
    rr.allreduce(full(1, 1))
    rr.barrier()


@seeing_nccl
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_blocking_call_launches_on_its_own_thread_and_stream(call):
    with new_stream() as stream:
        tensor = full(2 * SIZE, 1)
        # A round that the engine's own thread has ended can go to the NCCL thread.
        del on_device.double.nccl.callers[:]
        for _ in range(10):
            assert (host(call(tensor)) == 1).all()
    assert on_device.double.nccl.callers.count((threading.current_thread(), stream)) >= 5


@seeing_nccl
def test_a_repeated_call_uploads_nothing(monkeypatch):
    tensors, asarray, uploads = [full(7, 1), full(9, 1)], cupy.asarray, []
    monkeypatch.setattr(cupy, "asarray", lambda host: uploads.append(host) or asarray(host))
    for _ in range(10):
        rr.grouped_allreduce_(tensors, postscale_factor=2)
    assert 1 <= len(uploads) <= 2  # There is one for each stream.
    assert (host(tensors[1]) == 1024).all()


@contextmanager
def capturing(stream):
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)  # as PyTorch does
    try:
        yield
    finally:
        stream.end_capture()  # It raises if the capture is void.


@over_nccl
@pytest.mark.parametrize("call", [rr.allreduce_async, rr.allgather_async])
def test_a_capture_beside_our_operations(call):
    with new_stream() as stream:
        tensor, other = full(5, 1), full(5, 0)
        other[...] = 1  # Its kernel is compiled here, outside the capture.
        handles = [call(tensor)] if RANK == 0 else []
        if RANK == 0:  # Its operation matches, is launched and is watched during the capture.
            with capturing(stream):
                COMM.Barrier()
                other[...] = 2
                time.sleep(0.3)
        else:
            COMM.Barrier()
            handles.append(call(tensor))
        assert (host(rr.synchronize(handles[0])) == 1).all()
        assert (host(other) == 1).all()


def test_synchronize_is_refused_in_a_capture_and_works_after_it():
    with new_stream() as stream:
        handle = rr.allreduce_async(full(5, 1), op=rr.Sum)
        with capturing(stream), pytest.raises(ValueError, match="CUDA graph"):
            rr.synchronize(handle)
        assert (host(rr.synchronize(handle)) == SIZE).all()


@over_nccl
def test_memory_is_flat_over_many_steps():
    params = [full(1000, 0), full(3, 0)]
    opt, used = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1)), []
    steps = 500 if on_device.REAL else 15
    for _ in range(2):
        for _ in range(steps):
            opt.step([full(1000, 1), full(3, 1)])
        rr.barrier()
        used.append(cupy.get_default_memory_pool().used_bytes())
    assert used[1] == used[0]
    assert (host(params[0]) == -2 * steps).all()


def test_results_and_scratch_come_from_the_callers_allocator():
    pool, requests = cupy.get_default_memory_pool(), []
    tensors = [full(100, 1), full(200, 1)]
    with cupy.cuda.using_allocator(lambda size: requests.append(size) or pool.malloc(size)):
        results = rr.synchronize(rr.grouped_allreduce_async(tensors))
    assert {400, 800, 1200} <= set(requests)
    assert (host(results[1]) == 1).all()


@seeing_nccl
@pytest.mark.parametrize("call", ["allreduce", "allgather"])
def test_an_interrupt_anywhere_after_the_announcement_leaves_the_others_their_result(call):
    """Python runs a signal's handler as a function starts or a call returns. Try each place."""
    for place in itertools.count():
        tensor, was_raised = full(3, 1), False
        if RANK == 0:
            was_raised = interrupted_at(place, CALLS[call], tensor)
            tensor[...] = -1
        else:
            assert (host(CALLS[call](tensor)) == 1).all()
        rr.barrier()
        if not COMM.bcast(was_raised):
            break
    assert place > 20


def interrupted_at(place, call, tensor):
    places, is_armed = itertools.count(), False

    def interrupt(frame, event, _):
        nonlocal is_armed
        is_armed |= (frame.f_code.co_name, event) == ("_announce", "return")
        is_ours = frame.f_globals["__name__"].startswith("ringreduce.")
        if (
            is_armed
            and is_ours
            and event in ("call", "return", "c_return")
            and next(places) == place
        ):
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        call(tensor)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_a_signals_handler_can_make_a_collective_in_the_middle_of_one():
    inner = []

    def handler(frame, event, _):
        if event == "call" and frame.f_code.co_name == "launch_here":
            sys.setprofile(None)
            inner.append(rr.allreduce(full(2, 2), op=rr.Sum))

    sys.setprofile(handler)
    outer = rr.allreduce(full(2, 1), op=rr.Sum)
    assert np.array_equal([host(outer), host(inner[0])], [[SIZE] * 2, [2 * SIZE] * 2])
