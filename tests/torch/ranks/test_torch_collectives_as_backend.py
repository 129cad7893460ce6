"""The backend's calls on this suite's device. tests/backend has the rest, for the CPU."""

import os

import pytest
import torch
import torch.distributed as dist

import ringreduce.torch as hvd

RANK, SIZE = hvd.rank(), hvd.size()
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module", autouse=True)
def _default_group():
    before = dict(os.environ)
    hvd.init_process_group()
    yield
    dist.destroy_process_group()
    for name in os.environ.keys() - before:
        del os.environ[name]


def own(*shape):
    return torch.full(shape, float(RANK))


@pytest.mark.parametrize("is_async", [False, True])
def test_each_way_in_which_results_arrive(is_async):
    def run(call, *arguments):
        if work := call(*arguments, async_op=is_async):
            work.wait()

    ranks, total = list(range(SIZE)), sum(range(SIZE))
    run(dist.all_reduce, tensor := own(3, 2).t())
    assert tensor.tolist() == [[total] * 3] * 2
    run(dist.broadcast, tensor := own(2), SIZE - 1)
    assert tensor.tolist() == [SIZE - 1] * 2
    run(dist.all_gather_into_tensor, tensor := own(SIZE), own(1))
    assert tensor.tolist() == ranks
    run(dist.all_gather, parts := [own(2) for _ in ranks], own(2))
    assert torch.stack(parts).t().tolist() == [ranks] * 2
    run(dist.reduce_scatter_tensor, tensor := own(1), torch.arange(float(SIZE)))
    assert tensor.tolist() == [RANK * SIZE]
    run(dist.all_to_all_single, tensor := own(SIZE), own(SIZE))
    assert tensor.tolist() == ranks
    run(dist.gather, own(1), parts := [own(1) for _ in ranks if RANK == 0], 0)
    assert [part.item() for part in parts] == ranks * (RANK == 0)
    run(dist.scatter, tensor := own(1), [own(1) + 7 + rank for rank in ranks if RANK == 0], 0)
    assert tensor.item() == 7 + RANK
    run(dist.all_reduce, tensor := torch.tensor([1 << RANK]), dist.ReduceOp.BOR)
    assert tensor.item() == (1 << SIZE) - 1
    run(dist.barrier)


@pytest.mark.skipif(SIZE == 1, reason="needs 2 ranks")
def test_sends_round_the_ring():
    sending = dist.isend(own(2, 3), (RANK + 1) % SIZE)
    dist.recv(received := own(3, 2).t(), (RANK - 1) % SIZE)
    sending.wait()
    assert received.tolist() == [[(RANK - 1) % SIZE] * 3] * 2
