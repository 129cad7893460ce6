import numpy as np
import pytest

import ringreduce as rr

from gpu_support import DTYPES, LARGE, full, gpu, host
from support import RANK, SIZE, inputs


@pytest.mark.parametrize("length", [0, 5, LARGE])
def test_broadcast_from_every_root(length):
    for root in range(SIZE):
        own = gpu(np.arange(length, dtype=np.int32) + RANK)
        assert np.array_equal(host(rr.broadcast(own, root)), np.arange(length) + root)
        assert np.array_equal(host(own), np.arange(length) + RANK)
        assert rr.broadcast_(own, root) is own
        assert np.array_equal(host(own), np.arange(length) + root)


def test_broadcasts_in_flight_keep_their_roots():
    handles = [rr.broadcast_async(full(3, RANK), root % SIZE) for root in range(2 * SIZE)]
    assert [host(rr.synchronize(handle))[0] for handle in handles] == [*range(SIZE)] * 2


def test_every_dtype_travels():
    everyone = [inputs(dtype, (SIZE, 3)) for dtype in DTYPES]
    tensors = [gpu(each[RANK]) for each in everyone]
    joined, dealt = rr.grouped_allgather(tensors), list(map(rr.alltoall, tensors))
    rr.broadcast_parameters(tensors, SIZE - 1)
    for index, each in enumerate(everyone):
        assert joined[index].dtype == dealt[index].dtype == each.dtype
        assert np.array_equal(host(joined[index]), np.concatenate(each))
        assert np.array_equal(host(dealt[index]), each[:, RANK])
        assert np.array_equal(host(tensors[index]), each[-1])


@pytest.mark.parametrize("rows", [0, 1, 5001])
def test_allgather_of_uneven_rows(rows):
    parts = [np.arange(rows * r * 3, dtype=np.int16).reshape(-1, 3) + r for r in range(SIZE)]
    assert np.array_equal(host(rr.allgather(gpu(parts[RANK]))), np.concatenate(parts))


def test_allgather_of_scalars_columns_and_empty_rows():
    assert host(rr.allgather(full((), RANK))).tolist() == list(range(SIZE))
    column = gpu(np.array([[RANK, 9], [RANK, 9]]))[:, 0]
    assert host(rr.allgather(column)).tolist() == sorted([*range(SIZE)] * 2)
    assert rr.allgather(full((2, 0), 1)).shape == (2 * SIZE, 0)


@pytest.mark.parametrize("splits_on", [list, gpu])
def test_alltoall_with_splits(splits_on):
    splits = np.random.default_rng(0).integers(0, 3, (SIZE, SIZE))
    splits[0] = splits[:, 0] = 0  # a rank with nothing to send or receive

    def block(source, target):
        return np.full((splits[source, target], 2), 10 * source + target)

    own = gpu(np.concatenate([block(RANK, target) for target in range(SIZE)]))
    rows, received = rr.synchronize(rr.alltoall_async(own, splits_on(splits[RANK].tolist())))
    assert np.array_equal(host(rows), np.concatenate([block(each, RANK) for each in range(SIZE)]))
    assert received.tolist() == splits[:, RANK].tolist()


@pytest.mark.skipif(rr.size() == 1, reason="needs 2 ranks")
def test_send_and_recv():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    if rr.rank() == 0:
        rr.send(gpu(values), 1)
    elif rr.rank() == 1:
        rr.recv(received := gpu(np.zeros_like(values)), 0)
        np.testing.assert_array_equal(host(received), values)
