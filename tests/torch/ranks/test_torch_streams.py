"""What only CUDA tensors have: streams, graph captures, and an allocator of their own."""

import os

import pytest
import torch

import ringreduce.torch as hvd
from ringreduce.core.groups.world import world

from support import RANK, SIZE
from torch_support import assert_close, backward, sgd, weight

if not os.environ.get("TORCH_ON_GPU"):
    pytest.skip("needs a GPU or the double", allow_module_level=True)

import cupy

import on_device

if not on_device.REAL:
    from double import for_torch, memory, streams

MEAN = (SIZE + 1) / 2  # of RANK + 1


def late_loss(param):
    """Its gradient is RANK + 1, and is added on a side stream, behind a slow kernel."""
    if on_device.REAL:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = (param * (RANK + 1)).sum()
        loss.register_hook(lambda _: torch.cuda._sleep(200_000_000))
        torch.cuda.current_stream().wait_stream(stream)
        return loss

    def add_late(param):
        view = memory.at(param.grad.data_ptr(), param.grad.nbytes).view("f4")
        stream._enqueue(lambda: view.fill(RANK + 1))
        for_torch.current = main

    main, stream = for_torch.current, streams.Stream(non_blocking=True)
    loss = (param * 0).sum()
    loss.register_hook(lambda _: setattr(for_torch, "current", stream))
    param.register_post_accumulate_grad_hook(add_late)
    return loss


def test_an_early_bucket_waits_for_a_gradient_from_a_side_stream(when_sent):
    if when_sent == "at the end" and not on_device.REAL:
        pytest.skip("there it is autograd that waits")
    first, late = weight(0.0), weight(0.0, 0.0)
    opt = sgd([first, late])
    for _ in range(2):  # These steps make the buckets.
        backward((first, 0.0), (late, 0.0))
        opt.step()
        opt.zero_grad()
    (first.sum() + late_loss(late)).backward()
    assert_close(late.grad, [MEAN] * 2)


def requests_to_cupy():
    pool = cupy.get_default_memory_pool()
    return pool.total_bytes() if on_device.REAL else pool.requests


def used_by_torch():
    hvd.barrier()
    world().gpu._dispatcher.flight.lane_of(world()).known_steps.clear()  # That cache is bounded.
    return torch.cuda.memory_allocated() if on_device.REAL else memory.frameworks_pool.used_bytes()


def test_no_memory_comes_from_cupys_pool(when_sent):
    on_device.REAL and cupy.get_default_memory_pool().free_all_blocks()
    before, tensor = requests_to_cupy(), torch.ones(SIZE, 3)
    results = [
        hvd.allreduce(tensor.t()),
        *hvd.synchronize(hvd.grouped_allreduce_async([tensor, tensor[0]])),
        hvd.synchronize(hvd.allgather_async(tensor)),
        hvd.reducescatter(tensor),
        hvd.alltoall(tensor),
    ]
    assert all((result == 1).all() for result in results)
    w = weight(0.0, 0.0)
    opt = sgd([w], skip_nonfinite=True, compression=hvd.Compression.fp16)
    for _ in range(3):
        opt.zero_grad()
        opt.set_samples(RANK + 1)
        backward((w, 1.0))
        opt.step()
    assert_close(w, [-3, -3], 1e-2)
    assert requests_to_cupy() == before


def test_cupys_current_stream_is_left_as_it_was():
    stream = cupy.cuda.Stream(non_blocking=True).use()
    hvd.allreduce(torch.ones(1))
    assert cupy.cuda.get_current_stream() is stream
    cupy.cuda.Stream.null.use()


def test_a_compressor_may_keep_the_gradient_that_it_is_given():
    class Keeping:
        @staticmethod
        def compress(tensor):
            kept.append(tensor)
            return tensor.clone(), None

        @staticmethod
        def decompress(tensor, context):
            return tensor

    kept, w = [], weight(*[0.0] * 100)
    opt = sgd([w], compression=Keeping)
    for value in (1.0, 2.0, 3.0):
        opt.zero_grad()
        backward((w, value))
        opt.step()
    assert [tensor.unique().tolist() for tensor in kept] == [[1], [2], [3]]


def test_memory_is_flat_over_many_steps(when_sent):
    params, used = [weight(*[0.0] * 1000), weight(0.0)], []
    opt, steps = sgd(params), 500 if on_device.REAL else 10
    for _ in range(2):
        for _ in range(steps):
            opt.zero_grad()
            backward(*((param, RANK + 1.0) for param in params))
            opt.step()
            hvd.allreduce(params[0].detach())
        used.append(used_by_torch())
    assert used[1] == used[0]
    assert_close(params[1], [-2 * steps * MEAN])


@pytest.mark.skipif(not on_device.REAL, reason="the double has no graphs of torch's")
def test_torchs_graph_capture_beside_our_operations():
    tensor, other, graph = torch.ones(5), torch.zeros(5), torch.cuda.CUDAGraph()
    handle = hvd.allgather_async(tensor)
    with torch.cuda.graph(graph):
        other += 1
        with pytest.raises(ValueError, match="CUDA graph"):
            hvd.synchronize(handle)
    graph.replay()
    assert (hvd.synchronize(handle) == 1).all()
    assert (other == 1).all()
