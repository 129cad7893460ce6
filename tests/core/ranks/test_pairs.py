"""send and recv."""

import numpy as np
import pytest

import ringreduce as rr

RANK, SIZE = rr.rank(), rr.size()
pytestmark = pytest.mark.skipif(SIZE == 1, reason="needs 2 ranks")


def values(count, sender):
    return np.arange(count, dtype=np.int32) * 7 + sender


@pytest.mark.parametrize("count", [0, 1, 512, 513, 4096, 4097, 65_535, 65_536, 1_300_001])
def test_a_chain_of_ranks(count):
    received = np.empty(count, np.int32)
    if RANK > 0:
        assert rr.recv(received, RANK - 1) == RANK - 1
        np.testing.assert_array_equal(received, values(count, RANK - 1))
    if RANK < SIZE - 1:
        (own := values(count, RANK)).flags.writeable = False
        rr.send(own, RANK + 1)


def test_any_rank_may_be_the_sender():
    if RANK > 0:
        rr.send(values(3000, RANK), 0, tag=5)
    else:
        senders = []
        for _ in range(SIZE - 1):
            senders.append(rr.recv(received := np.empty(3000, np.int32), tag=5))
            np.testing.assert_array_equal(received, values(3000, senders[-1]))
        assert sorted(senders) == list(range(1, SIZE))


def test_views_and_other_byte_orders():
    grid = np.zeros((4, 6), ">f8")
    if RANK == 0:
        rr.send(np.arange(12.0).reshape(3, 4).T, 1)
    elif RANK == 1:
        rr.recv(grid[:, ::2], 0)
        np.testing.assert_array_equal(grid[:, ::2].T.ravel(), np.arange(12))
        assert not grid[:, 1::2].any()


def test_ranks_of_a_process_set_keep_their_numbers():
    ends = rr.add_process_set([SIZE - 2, SIZE - 1]) if SIZE > 2 else rr.global_process_set
    if RANK == SIZE - 1:
        rr.send(7, SIZE - 2, process_set=ends)
    elif RANK == SIZE - 2:
        assert rr.recv(received := np.array(0), process_set=ends) == SIZE - 1
        assert received == 7
    rr.remove_process_set(ends)


@pytest.mark.parametrize(
    ("expected", "cause"),
    [(np.zeros((3, 2), np.float32), "tensor shapes"), (np.zeros((2, 3), np.int32), "data types")],
)
def test_a_mismatch_is_raised_on_both_and_they_go_on(expected, cause):
    if RANK > 1:
        return
    with pytest.raises(rr.MismatchError, match=f"Mismatched {cause}") as caught:
        rr.recv(expected, 0) if RANK else rr.send(np.ones((2, 3), np.float32), 1)
    assert "send to rank 1 of float32 (2, 3)" in str(caught.value)
    assert f"recv from rank 0 of {expected.dtype} {expected.shape}" in str(caught.value)
    rr.recv(expected, 0) if RANK else rr.send(np.ones_like(expected), 1)
    assert expected.all() == bool(RANK)
    expected[...] = 0


def test_a_refused_send_is_not_paired_with_the_next():
    if RANK == 0:
        with pytest.raises(TypeError, match="dtype"):
            rr.send(np.array(["text"]), 1)
    elif RANK == 1:
        with pytest.raises(rr.MismatchError, match="A rank refused its arguments"):
            rr.recv(np.zeros(1), 0)


@pytest.mark.parametrize("peer", [RANK, SIZE, None])
def test_the_other_rank_must_exist(peer):
    with pytest.raises(ValueError, match=r"cannot send|needs the rank"):
        rr.send(1, peer)
