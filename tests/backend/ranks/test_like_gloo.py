"""Each collective gives what Gloo gives, on seeded inputs of every layout."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

RANK, SIZE = dist.get_rank(), dist.get_world_size()
ROOT = SIZE - 1
SHAPES = [(), (0, 3), (5, 3), (301, 257)]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Maker:
    """The values are small whole numbers, so that the order of addition cannot matter."""

    def __init__(self, shape, dtype, has_gaps):
        self.shape, self._dtype, self._has_gaps = shape, dtype, has_gaps
        self._random = torch.Generator().manual_seed(RANK)

    def __call__(self, shape=None):
        shape = self.shape if shape is None else shape
        tensor = torch.randint(0, 4, shape, generator=self._random).to(self._dtype)
        return torch.stack([tensor, tensor], -1)[..., 0] if self._has_gaps else tensor

    def each(self):
        return [self() for _ in range(SIZE)]

    def joined(self):
        rows, *rest = self.shape or (1,)
        return self((SIZE * rows, *rest))

    def row(self):
        return self(self.shape or (1,))


def all_reduce(make, op=ReduceOp.SUM, **how):
    return dist.all_reduce(tensor := make(), op, **how), tensor


def all_reduce_coalesced(make, **how):
    return dist.all_reduce_coalesced(tensors := [make(), make((2,))], **how), tensors


def reduce(make, op=ReduceOp.SUM, **how):
    return dist.reduce(tensor := make(), ROOT, op, **how), [tensor] * (RANK == ROOT)


def broadcast(make, **how):
    return dist.broadcast(tensor := make(), ROOT, **how), tensor


def all_gather(make, **how):
    return dist.all_gather(outputs := make.each(), make(), **how), outputs


def all_gather_into_tensor(make, **how):
    return dist.all_gather_into_tensor(output := make.joined(), make.row(), **how), output


def all_gather_coalesced(make, **how):
    outputs = [[make(), make((2,))] for _ in range(SIZE)]
    return dist.all_gather_coalesced(outputs, [make(), make((2,))], **how), outputs


def reduce_scatter(make, op=ReduceOp.SUM, **how):
    return dist.reduce_scatter(output := make(), make.each(), op, **how), output


def reduce_scatter_tensor(make, op=ReduceOp.SUM, **how):
    return dist.reduce_scatter_tensor(output := make.row(), make.joined(), op, **how), output


def gather(make, **how):
    outputs = make.each() if RANK == ROOT else None
    return dist.gather(make(), outputs, ROOT, **how), outputs or []


def scatter(make, **how):
    return dist.scatter(
        output := make(), make.each() if RANK == ROOT else None, ROOT, **how
    ), output


def all_to_all(make, **how):
    outputs, inputs = make.each(), make.each()
    if dist.get_backend(how["group"]) != "gloo":
        return dist.all_to_all(outputs, inputs, **how), outputs
    joined = torch.stack(outputs)  # Gloo has only the single form.
    return dist.all_to_all_single(joined, torch.stack(inputs), **how), list(joined)


def all_to_all_single(make, **how):
    return dist.all_to_all_single(output := make.joined(), make.joined(), **how), output


def uneven_all_to_all(make, **how):
    given, expected = (
        [(a + 2 * b) % 3 for a, b in pairs]
        for pairs in (
            [(RANK, other) for other in range(SIZE)],
            [(other, RANK) for other in range(SIZE)],
        )
    )
    output, tensor = make((sum(expected), *make.shape)), make((sum(given), *make.shape))
    return dist.all_to_all_single(output, tensor, expected, given, **how), output


def compare(call, gloo, shape, dtype, has_gaps, is_async, **op):
    """Gloo takes some tensors with gaps for tensors without, so it gets none."""
    _, expected = call(Maker(shape, dtype, False), group=gloo, **op)
    work, result = call(Maker(shape, dtype, has_gaps), group=None, async_op=is_async, **op)
    if is_async:
        work.wait()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, msg=f"{shape} {dtype} {has_gaps}")


@pytest.mark.parametrize(
    "call",
    [
        *(all_reduce, all_reduce_coalesced, reduce, broadcast, all_gather, all_gather_into_tensor),
        *(all_gather_coalesced, reduce_scatter, reduce_scatter_tensor, gather, scatter, all_to_all),
        *(all_to_all_single, uneven_all_to_all),
    ],
)
def test_a_collective(call, gloo):
    for turn, case in enumerate(itertools.product(SHAPES, DTYPES, (False, True))):
        compare(call, gloo, *case, is_async=turn % 3 == 0)


@pytest.mark.parametrize("call", [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor])
@pytest.mark.parametrize("op", ["PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
def test_an_op(call, op, gloo):
    for dtype in [torch.int32, torch.bool, *[torch.float64] * (op[0] != "B")]:
        compare(call, gloo, (5, 3), dtype, True, False, op=getattr(ReduceOp, op))


@pytest.mark.parametrize("call", [all_reduce, reduce_scatter_tensor])
@pytest.mark.parametrize("dtype", [torch.float64, torch.int32])
def test_an_average(call, dtype, gloo):
    _, total = call(Maker((5, 3), dtype, False), group=gloo)
    _, result = call(Maker((5, 3), dtype, False), ReduceOp.AVG)
    torch.testing.assert_close(result, (total.double() / SIZE).to(dtype))


def test_a_sum_with_a_factor():
    dist.all_reduce(tensor := torch.ones(3), dist._make_nccl_premul_sum(0.5))
    assert tensor.tolist() == [SIZE / 2] * 3


def test_a_sparse_sum(gloo):
    dense = torch.zeros(6, 2).index_fill(0, torch.tensor([0, RANK + 1]), RANK + 1)
    dist.all_reduce(expected := dense.to_sparse(1), group=gloo)
    dist.all_reduce(result := dense.to_sparse(1))
    torch.testing.assert_close(result.to_dense(), expected.to_dense())


def test_objects(gloo):
    def exchange(group):
        everyone, at_root, told, own = [None] * SIZE, [None] * SIZE, [RANK, "x" * RANK], [None]
        dist.all_gather_object(everyone, {"rank": "x" * RANK}, group)
        dist.gather_object("y" * RANK, at_root if RANK == ROOT else None, ROOT, group)
        dist.broadcast_object_list(told, ROOT, group)
        dist.scatter_object_list(own, ["z" * rank for rank in range(SIZE)], ROOT, group)
        passed = [("from", RANK)]
        if RANK < 2:
            (dist.recv_object_list if RANK else dist.send_object_list)(passed, 1 - RANK, group)
        return everyone, at_root, told, own, passed

    assert exchange(None) == exchange(gloo)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_of_sends_and_receives(shape, gloo):
    def round_the_ring(group, has_gaps):
        make = Maker(shape, torch.float32, has_gaps)
        received = [make(), make()]
        batch = [dist.P2POp(dist.isend, make(), (RANK + 1) % SIZE, group, tag) for tag in (1, 0)]
        batch += [
            dist.P2POp(dist.irecv, received[tag], (RANK - 1) % SIZE, group, tag) for tag in (0, 1)
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return received

    torch.testing.assert_close(round_the_ring(None, True), round_the_ring(gloo, False))
