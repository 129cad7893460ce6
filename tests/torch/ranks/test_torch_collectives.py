import pytest
import torch
from torch import nn

import ringreduce.torch as hvd

from support import RANK, SIZE, several_ranks
from torch_support import assert_close, train_both

TOTAL = SIZE * (SIZE + 1) // 2
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.complex64, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_collective_keeps_the_dtype(dtype):
    base = torch.arange(2 * SIZE).reshape(SIZE, 2).to(dtype)
    own = base * (RANK + 1)
    results = [
        (hvd.allreduce(own, op=hvd.Sum), base * TOTAL),
        (hvd.synchronize(hvd.allreduce_async(base)), base),
        (hvd.reducescatter(own, op=hvd.Sum), base[RANK : RANK + 1] * TOTAL),
        (hvd.broadcast(own, SIZE - 1), base * SIZE),
        (hvd.allgather(own), torch.cat([base * (rank + 1) for rank in range(SIZE)])),
        (hvd.alltoall(own), torch.stack([base[RANK] * (rank + 1) for rank in range(SIZE)])),
        (hvd.grouped_allreduce_([own.clone(), own.clone()], average=False)[0], base * TOTAL),
    ]
    for result, expected in results:
        torch.testing.assert_close(result, expected, atol=0, rtol=0)


def test_bools_columns_conjugates_and_empty_tensors():
    assert hvd.allreduce(torch.tensor([RANK == 0, False]), op=hvd.Max).tolist() == [True, False]
    matrix = torch.tensor([[1.0, 2], [3, 4]]) * (RANK + 1)
    hvd.allreduce_(matrix[:, 0], op=hvd.Sum)
    assert matrix.tolist() == [[TOTAL, 2 * (RANK + 1)], [3 * TOTAL, 4 * (RANK + 1)]]
    assert hvd.allreduce(torch.tensor([1j]).conj()).tolist() == [-1j]
    assert hvd.allgather(torch.ones(RANK, 2)).shape == (TOTAL - SIZE, 2)
    assert hvd.allreduce(torch.tensor(2.0)).shape == ()


def test_integers_round_toward_zero_at_each_stage():
    own = torch.tensor([7, -7]) * (RANK == 0)
    assert hvd.allreduce(own).tolist() == [7 // SIZE, -(7 // SIZE)]
    tensors = [torch.tensor([3, -3]), torch.tensor([3.0])]
    results = hvd.grouped_allreduce_(tensors, op=hvd.Sum, prescale_factor=0.5, postscale_factor=1.5)
    assert results[0] is tensors[0]
    assert [t.tolist() for t in tensors] == [[int(1.5 * SIZE), -int(1.5 * SIZE)], [2.25 * SIZE]]


@pytest.mark.parametrize("compression", [hvd.Compression.fp16, hvd.Compression.bf16])
def test_compression(compression):
    result = hvd.allreduce(torch.tensor([1 + 2.0**-12]), compression=compression)
    assert (result.dtype, result.item()) == (torch.float32, 1)


def test_gradients_are_horovods():
    def gradient(collective, rows=SIZE):
        own = torch.ones(rows, requires_grad=True)
        (collective(own) * (RANK + 1)).sum().backward()
        return own.grad.tolist()

    mean = TOTAL / SIZE
    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2)) == [2 * TOTAL] * SIZE
    assert gradient(lambda x: hvd.grouped_allreduce([x, x])[1]) == [mean] * SIZE
    assert gradient(hvd.allgather, rows=RANK + 1) == [mean] * (RANK + 1)
    assert gradient(lambda x: hvd.broadcast(x, 0)) == [mean * (RANK == 0)] * SIZE
    assert gradient(hvd.alltoall) == gradient(hvd.reducescatter) == [*range(1, SIZE + 1)]
    assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum))[0] == SIZE


def test_alltoall_with_splits():
    splits = torch.arange(SIZE)
    rows, received = hvd.alltoall(torch.full((int(splits.sum()),), RANK), splits)
    assert (rows.tolist(), received.tolist()) == (sorted([*range(SIZE)] * RANK), [RANK] * SIZE)
    assert hvd.synchronize(hvd.alltoall_async(torch.ones(SIZE)))[1].tolist() == [1] * SIZE


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_sparse(op):
    own = torch.eye(SIZE)[RANK].mul(6).to_sparse()
    result = hvd.sparse_allreduce_async(own, "sparse", op)()
    assert result.to_dense().tolist() == [6 / (SIZE if op == hvd.Average else 1)] * SIZE


def test_broadcast_parameters_leaves_tensors_resizable_and_objects_may_be_lambdas():
    model = nn.BatchNorm1d(2)
    model.running_mean += RANK
    hvd.broadcast_parameters(model.state_dict(), root_rank=SIZE - 1)
    hvd.broadcast_parameters(model.named_parameters(), root_rank=0)
    assert model.running_mean.tolist() == [SIZE - 1] * 2
    assert model.running_mean.resize_(100).shape == (100,)
    assert hvd.broadcast_object(lambda rank=RANK: rank)() == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hvd.allreduce([1.0]), TypeError, "must be a torch.Tensor"),
        (lambda: hvd.allreduce(torch.ones(1).to_sparse()), TypeError, "sparse_allreduce_async"),
        (lambda: hvd.allreduce(torch.ones(1, device="meta")), TypeError, "is on meta"),
        (lambda: hvd.allreduce(torch.ones(1).to(torch.float8_e5m2)), TypeError, "float8"),
        (lambda: hvd.reducescatter(torch.ones(1), op=hvd.Adasum), ValueError, "only allreduce"),
        (lambda: hvd.allreduce(torch.ones(1), True, op=hvd.Sum), ValueError, "supersedes average"),
        (lambda: hvd.allreduce(torch.ones(1), compression="fp16"), TypeError, "compression must"),
        (lambda: hvd.alltoall(torch.ones(SIZE), torch.ones(SIZE)), ValueError, "32-bit integer"),
        (lambda: hvd.broadcast_parameters(nn.Linear(1, 1), 0), ValueError, "state_dict"),
    ],
)
def test_one_rank_is_refused(call, error, message):
    if RANK == 0:
        with pytest.raises(error, match=message):
            call()
    else:
        with pytest.raises(hvd.MismatchError, match=message):
            hvd.allreduce(torch.ones(1))
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == SIZE


def test_an_elastic_state_is_synced_and_restored_in_place():
    model, loose = torch.nn.BatchNorm1d(2), torch.nn.Parameter(torch.full([2], float(RANK)))
    optimizer = torch.optim.SGD([*model.parameters(), loose], lr=1, momentum=0.5)
    state = hvd.elastic.TorchState(model, optimizer, loose=loose, best=torch.tensor(RANK))
    state.sync()
    (model(torch.rand(3, 2)).sum() + loose.sum()).backward()
    optimizer.step()
    state.best += 1
    state.restore()
    assert (state.loose is loose, loose.tolist(), state.best.item()) == (True, [0, 0], 0)
    assert (model.running_mean.tolist(), dict(optimizer.state)) == ([0, 0], {})


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_equals_batch_norm_on_the_joined_batch(options):
    torch.manual_seed(0)
    whole, slopes = 100 + torch.randn(2, 3 * SIZE + 1, 4, 5, dtype=torch.float64)
    own = slice(RANK, None, SIZE - 1) if RANK < SIZE - 1 else slice(0 if SIZE > 1 else None)
    ours, reference = (kind(4, **options).double() for kind in (hvd.SyncBatchNorm, nn.BatchNorm1d))
    for _ in range(2):
        x, y = whole[own].clone().requires_grad_(), whole.clone().requires_grad_()
        result, expected = ours(x), reference(y)
        (result * slopes[own]).sum().backward()
        (expected * slopes).sum().backward()
        assert_close(result, expected[own], 1e-8)
        assert_close(x.grad, y.grad[own], 1e-8)
    for mine, theirs in zip(ours.parameters(), reference.parameters(), strict=True):
        assert_close(hvd.allreduce(mine.grad, op=hvd.Sum), theirs.grad, 1e-8)
    for mine, theirs in zip(ours.buffers(), reference.buffers(), strict=True):
        assert_close(mine, theirs, 1e-8)


def test_sync_batch_norm_can_be_frozen():
    norm = hvd.SyncBatchNorm(2)
    norm.track_running_stats = False
    norm(torch.ones(3, 2))
    assert norm.running_mean.tolist() == [0, 0]


@several_ranks
def test_training_with_sync_batch_norm():
    def loop(model, optimizer, batch):
        if isinstance(optimizer, hvd.DistributedOptimizer):
            model[1].__class__ = hvd.SyncBatchNorm
        optimizer.zero_grad()
        model(batch).tanh().square().mean().backward()
        optimizer.step()

    train_both(lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)), loop, shape=(2, 4, 4))
