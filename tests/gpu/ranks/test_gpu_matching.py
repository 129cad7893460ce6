"""Disagreement, join and process sets."""

import json
import os
import random
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import ringreduce as rr
from ringreduce.core.groups.world import world

import on_device
from gpu_support import DTYPES, LARGE, Foreign, full, gpu, host, new_stream, with_the_double
from support import COMM, RANK, SIZE, assert_reduced, inputs, ops_for, several_ranks

LAST = RANK == SIZE - 1


def assert_gpu_still_works():
    assert host(rr.allreduce(full(1, RANK + 1), op=rr.Sum)) == SIZE * (SIZE + 1) // 2


@several_ranks
@pytest.mark.parametrize(
    ("odd_tensor", "odd_options", "message"),
    [
        (lambda: np.ones(4, np.float32), {}, r"Mismatched CPU/GPU(.|\n)*\(4,\) on the GPU"),
        (lambda: full(5, 1), {}, "Mismatched tensor shapes"),
        (lambda: full(4, 1, np.int32), {}, "Mismatched data types"),
        (lambda: full(4, 1), {"op": rr.Max}, "Mismatched reduction operations"),
        (lambda: full(4, 1), {"prescale_factor": 2}, "Mismatched prescale"),
        (lambda: full(4, 1), {"compression": rr.Compression.fp16}, "Mismatched data types"),
    ],
)
def test_mismatches(odd_tensor, odd_options, message):
    tensor, options = (odd_tensor(), odd_options) if LAST else (full(4, 1), {})
    with pytest.raises(rr.MismatchError, match=message):
        rr.allreduce_(tensor, **{"op": rr.Sum} | options)
    assert tensor.tolist() == [1] * len(tensor)
    assert_gpu_still_works()
    rr.barrier()
    for _ in range(5000):  # the NCCL thread lets go of the tensor
        if not world().gpu._dispatcher.waiting:
            return
        time.sleep(0.001)
    pytest.fail("the mismatched call is still held")


def captured(tensor):
    with new_stream() as stream:
        stream.begin_capture()
        try:
            rr.allreduce(tensor)
        finally:
            stream.end_capture()


Immutable = type("ArrayImpl", (Foreign,), {"__module__": "jaxlib._jax"})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rr.allreduce_(full(2, 1, int)), TypeError, "cannot hold an average"),
        (lambda: rr.allreduce(full(2, 1, bool), op=rr.Sum), TypeError, "only the ops Min and Max"),
        (lambda: rr.grouped_allreduce([np.ones(2), full(2, 1)]), ValueError, "tensor 0 is in host"),
        (lambda: rr.reducescatter(full((), 1)), ValueError, "a scalar has none"),
        (lambda: rr.alltoall(full(3, 1), [9] * SIZE), ValueError, "Sum of splits"),
        (lambda: rr.broadcast(full(2, 1), SIZE), ValueError, "invalid root rank"),
        (lambda: rr.allreduce_(Immutable(np.ones(2))), ValueError, "read-only"),
        (lambda: captured(full(2, 1)), ValueError, "CUDA graph"),
    ],
)
def test_one_rank_is_refused(call, error, message):
    if LAST:
        with pytest.raises(error, match=message):
            call()
    else:
        with pytest.raises(rr.MismatchError, match=message):
            rr.allreduce(full(2, 1))
    assert_gpu_still_works()


@with_the_double
def test_a_tensor_on_a_second_gpu_is_refused():
    assert_gpu_still_works()
    stray = full(2, 1)
    stray._pointer = SimpleNamespace(device_id=stray.data.device_id + 1, mem=stray.data.mem)
    with pytest.raises(ValueError, match=r"is on GPU \d, but this rank's collectives run on GPU"):
        rr.allreduce(stray)


def test_names_match_in_any_order_and_are_not_shared():
    order = random.Random(RANK).sample(range(20), 20)
    handles = {n: rr.allreduce_async(full(n, n), op=rr.Sum, name=str(n)) for n in order}
    for n, handle in handles.items():
        assert host(rr.synchronize(handle)).tolist() == [n * SIZE] * n
    handle = rr.allreduce_async(full(1, 1), name="taken")
    with pytest.raises(ValueError, match="same name"):
        rr.allreduce_async(full(1, 1), name="taken")
    assert host(rr.synchronize(handle)) == 1


@several_ranks
@pytest.mark.parametrize("op", [rr.Sum, rr.Average, rr.Min, rr.Max, rr.Product])
def test_a_joined_rank_gives_the_identity(op):
    everyone = [inputs(dtype, 7) for dtype in DTYPES if op in ops_for(dtype)]
    everyone += [inputs(np.dtype("float16"), 20_011), inputs(np.dtype("float32"), LARGE)]
    if not LAST:
        results = rr.grouped_allreduce([gpu(each[RANK]) for each in everyone], op=op)
        for result, each in zip(results, everyone, strict=True):
            each[-1] = each[0] if op in (rr.Min, rr.Max) else op is rr.Product
            assert_reduced(host(result), each, op)
    rr.join()


@several_ranks
def test_a_call_from_before_the_join_still_counts():
    handle = rr.allreduce_async(full(2, 1), op=rr.Sum)
    if not LAST:
        assert host(rr.allreduce(full(1, 1), op=rr.Sum, prescale_factor=2)) == 2 * (SIZE - 1)
        with pytest.raises(rr.MismatchError, match="not supported with Join"):
            rr.allgather(full(1, 1))
    rr.join()
    assert host(rr.synchronize(handle)).tolist() == [SIZE] * 2


@pytest.mark.skipif(SIZE < 3, reason="needs 3 ranks or more")
def test_overlapping_sets_in_any_order_and_from_any_thread():
    """On one stream, ranks that launched these in different orders would deadlock."""
    sets = [rr.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2], [2])]
    own = [each for each in [*sets, rr.global_process_set] if each.included()]
    device, wrong = cupy.cuda.runtime.getDevice(), []

    def work(process_set):
        cupy.cuda.runtime.setDevice(device)
        rng, options = random.Random(RANK), {"op": rr.Sum, "process_set": process_set}
        with new_stream():
            handles = []
            for step in range(15):
                time.sleep(rng.choice([0, 0, 0.002]))
                handles.append(rr.allreduce_async(full(2, step + RANK), **options))
            root = process_set.ranks[-1]
            got = [host(rr.broadcast(full(1, RANK), root, process_set=process_set))[0] - root]
            for step, handle in enumerate(handles):
                got.append(
                    host(rr.synchronize(handle))[0] - sum(step + r for r in process_set.ranks)
                )
        wrong.append(any(got))

    threads = [threading.Thread(target=work, args=[each]) for each in own]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * len(own)
    assert all(list(map(rr.remove_process_set, sets)))
    assert on_device.REAL or len(on_device.double.nccl.communicators) <= 1


def test_the_timeline_shows_the_transfer_until_the_gpu_is_done():
    path = Path(tempfile.gettempdir(), f"ringreduce-{COMM.bcast(os.getpid())}.json")
    rr.start_timeline(path)
    rr.allreduce(full(2, 1), name="on gpu")
    rr.barrier()
    rr.stop_timeline()
    if RANK == 0:
        events = json.loads(path.read_text())
        path.unlink()
        assert sum(event.get("name") == "transfer allreduce.on gpu" for event in events) == SIZE
        assert len({sum(event["ph"] == phase for event in events) for phase in "BE"}) == 1
