"""What the backend promises beyond Gloo's results."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import ringreduce as rr

RANK, SIZE = dist.get_rank(), dist.get_world_size()
ODD = RANK == SIZE - 1
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def ones(*shape):
    return torch.ones(shape)


def assert_in_step():
    dist.all_reduce(total := ones(1))
    assert total == SIZE


@pytest.mark.parametrize(
    ("call", "parts"),
    [
        (lambda: dist.all_reduce(ones(2 + ODD)), ["(2,)", "(3,)"]),
        (lambda: dist.all_reduce(ones(2).double() if ODD else ones(2)), ["float32", "float64"]),
        (lambda: dist.all_reduce(ones(2), ReduceOp.MAX if ODD else ReduceOp.SUM), ["Max", "Sum"]),
        (lambda: dist.broadcast(ones(2), int(ODD)), ["root_rank=0", "root_rank=1"]),
        (lambda: dist.reduce(ones(2), int(ODD)), ["reduce to rank 0", "reduce to rank 1"]),
        (lambda: dist.all_gather([ones(2 + ODD)] * SIZE, ones(2 + ODD)), ["2)", "3)"]),
        (lambda: dist.reduce_scatter(ones(2 + ODD), [ones(2 + ODD)] * SIZE), ["2)", "3)"]),
        (lambda: dist.gather(ones(2 + ODD), [ones(2)] * SIZE * (RANK == 0)), ["2)", "3)"]),
        (lambda: dist.scatter(ones(2 + ODD), [ones(2)] * SIZE * (RANK == 0), 0), ["2)", "3)"]),
        (
            lambda: dist.all_to_all_single(ones(SIZE * (2 + ODD)), ones(SIZE * 2)),
            [f"sends 2 elements to rank {SIZE - 1} on", "expects 3"],
        ),
        (lambda: dist.barrier() if ODD else dist.all_reduce(ones(2)), ["barrier", "allreduce"]),
    ],
)
def test_a_mismatch_is_raised_on_all_ranks_with_both_values(call, parts):
    with pytest.raises(RuntimeError, match="Mismatched") as caught:
        call()
    assert [part for part in parts if part not in str(caught.value)] == []
    assert_in_step()


def test_a_wrong_output_on_one_rank_fails_the_call_on_all():
    with pytest.raises(ValueError if ODD else RuntimeError, match=f"with {2 * SIZE} elements"):
        dist.all_gather_into_tensor(ones(2 * SIZE + ODD), ones(2))
    assert_in_step()


def test_a_future_holds_the_error():
    work = dist.all_reduce(ones(2 + ODD), async_op=True)
    with pytest.raises(RuntimeError, match="Mismatched tensor shapes"):
        work.get_future().then(lambda future: future.value()).wait()
    assert work.is_completed()
    assert isinstance(work.exception(), rr.MismatchError)


def test_work_is_polled_and_has_a_future():
    if RANK == 0:
        work = dist.all_reduce(tensor := ones(3), async_op=True)
        assert not work.is_completed()
    rr.barrier()
    if RANK > 0:
        work = dist.all_reduce(tensor := ones(3), async_op=True)
    assert work.get_future().wait()[0].data_ptr() == tensor.data_ptr()
    assert work.is_completed()
    assert tensor.tolist() == [SIZE] * 3


def test_collectives_in_callbacks_pair_up_whatever_the_timing():
    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    futures = []
    for index in range(12):
        future = dist.all_reduce(ones(4) * index, async_op=True).get_future()
        time.sleep(0.01 * (index % SIZE == RANK))
        futures.append(future.then(reduce_again))
    assert [future.wait()[0] for future in futures] == [index * SIZE**2 for index in range(12)]


@pytest.mark.parametrize("count", [3, 5000, 100_000])
def test_inputs_and_outputs_may_share_memory(count):
    ranks = torch.arange(SIZE).repeat_interleave(count)
    own, other = (slice(r * count, (r + 1) * count) for r in (RANK, (RANK + 1) % SIZE))
    for part in (own, other):
        dist.all_gather_into_tensor(whole := torch.full_like(ranks, RANK), whole[part])
        assert whole.equal(ranks)
        dist.reduce_scatter_tensor(whole[part], whole)
        assert (whole[part] == RANK * SIZE).all()
    dist.all_to_all_single(whole := ranks + 10 * RANK, whole)
    assert whole.equal(10 * ranks + RANK)


def test_results_are_in_the_callers_memory_before_the_wait():
    output, parts = torch.zeros(SIZE, 3), [torch.zeros(3) for _ in range(SIZE)]
    works = [dist.all_gather_into_tensor(output, ones(1, 3), async_op=True)]
    works += [dist.all_gather(parts, ones(3), async_op=True)]
    dist.barrier()
    assert torch.cat([output.view(-1), *parts]).all()
    assert all(work.wait() for work in works)


@pytest.mark.parametrize("ending", ["barrier", "last call"])
def test_calls_that_are_not_waited_for_are_delivered_by_a_later_one(ending):
    dist.all_reduce(with_gaps := ones(3, 2).t(), async_op=True)
    dist.all_reduce(integers := torch.full((2,), 5), ReduceOp.AVG, async_op=True)
    dist.barrier() if ending == "barrier" else dist.all_reduce(ones(9999), async_op=True).wait()
    assert (with_gaps.unique().tolist(), integers.tolist()) == ([SIZE], [5, 5])


def test_a_late_future_holds_up_no_other_group():
    group = dist.new_group()
    late = dist.barrier(group, async_op=True).get_future() if RANK == 0 else None
    dist.all_reduce(ones(1), async_op=True).get_future().wait()
    rr.barrier()
    late.wait() if late else dist.barrier(group)
    dist.destroy_process_group(group)


def test_a_future_completes_an_inference_tensor():
    with torch.inference_mode():
        work = dist.all_reduce(torch.tensor([1 << RANK]), ReduceOp.BOR, async_op=True)
    assert work.get_future().wait()[0] == (1 << SIZE) - 1


def test_a_sum_with_a_factor_writes_nothing_after_a_mismatch():
    with pytest.raises(RuntimeError, match="Nothing was written"):
        dist.all_reduce(tensor := ones(2 + ODD), dist._make_nccl_premul_sum(3.0))
    assert tensor.unique() == 1


def test_the_groups_own_short_forms():
    group, parts = dist.group.WORLD, [ones(2) for _ in range(SIZE * (RANK == 0))]
    group.allreduce(tensor := ones(2) * RANK, ReduceOp.MAX).wait()
    group.gather(parts, tensor + RANK, 0).wait()
    group.scatter(tensor, parts, 0).wait()
    assert tensor.tolist() == [SIZE - 1 + RANK] * 2


def test_lists_of_uneven_tensors():
    dist.all_gather(parts := [torch.zeros(rank) for rank in range(SIZE)], ones(RANK) * RANK)
    assert [part.tolist() for part in parts] == [[rank] * rank for rank in range(SIZE)]
    dist.reduce_scatter(own := torch.zeros(RANK), parts)
    assert own.tolist() == [RANK * SIZE] * RANK


def test_a_type_that_numpy_lacks_is_moved():
    own = torch.full((2,), float(RANK)).to(torch.float8_e4m3fn)
    dist.all_gather_into_tensor(whole := own.new_empty(2 * SIZE), own)
    assert whole.float().tolist() == [rank for rank in range(SIZE) for _ in range(2)]


def test_recv_from_any_rank():
    if RANK > 0:
        dist.send(ones(2) * RANK, 0)
    for _ in range((SIZE - 1) * (RANK == 0)):
        assert dist.recv(tensor := ones(2)) == tensor[0]


def test_a_group_of_some_ranks_in_their_own_order():
    members = [SIZE - 1, 0]
    group = dist.new_group(members, sort_ranks=False)
    if RANK in members:
        dist.all_gather(parts := [ones(1), ones(1)], ones(1) * RANK, group)
        assert torch.cat(parts).tolist() == members
        dist.broadcast(tensor := ones(1) * RANK, SIZE - 1, group)
        assert tensor == SIZE - 1
        dist.destroy_process_group(group)
    assert_in_step()
