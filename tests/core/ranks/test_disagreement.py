import socket

import numpy as np
import pytest

import ringreduce as rr

from support import RANK, assert_job_still_works, several_ranks

pytestmark = several_ranks
ODD_ONE = RANK == 1


def odd_host():
    return rr.broadcast_object(socket.gethostname(), 1)


def assert_mismatch(call, cause, others, odd_one):
    with pytest.raises(rr.MismatchError) as caught:
        call()
    heading, first, second, advice = str(caught.value).splitlines()
    assert cause in heading
    assert first.startswith(("  rank 0 on", "  ranks 0, 2"))
    assert others in first
    assert second.startswith(f"  rank 1 on {odd_host()}: ")
    assert odd_one in second
    assert advice.startswith("Nothing was written.")
    assert_job_still_works()


@pytest.mark.parametrize(
    ("usual", "odd", "cause"),
    [
        (((4,), "float32"), ((5,), "float32"), "shapes"),
        (((4,), "float32"), ((500_000,), "float32"), "shapes"),
        (((200, 300), "float32"), ((300, 200), "float32"), "shapes"),
        (((2, 3), "float32"), ((3, 2), "float32"), "shapes"),
        (((), "float32"), ((1,), "float32"), "shapes"),
        (((4,), "float32"), ((4,), "int32"), "data types"),
    ],
)
def test_different_tensors(usual, odd, cause):
    shape, dtype = odd if ODD_ONE else usual
    own = np.ones(shape, dtype)
    shown = [f"{dtype} {shape}" for shape, dtype in (usual, odd)]
    assert_mismatch(lambda: rr.allreduce_(own, op=rr.Sum, name="g"), cause, *shown)
    assert_mismatch(lambda: rr.broadcast_(own, 0, name="g"), "operation 'g'", *shown)
    assert (own == 1).all()


def test_different_ops_and_roots():
    own = np.full(4, RANK + 1, np.float32)
    op = rr.Max if ODD_ONE else rr.Sum
    assert_mismatch(lambda: rr.allreduce_(own, op=op), "reduction operations", "Sum", "Max")
    root = int(ODD_ONE)
    assert_mismatch(lambda: rr.broadcast_(own, root), "root ranks", "rank=0", "rank=1")
    assert_mismatch(lambda: rr.broadcast_object(1, root), "calls", "rank=0", "rank=1")
    assert (own == RANK + 1).all()


def test_different_collectives():
    own = np.ones(4, np.float32)
    call = (lambda: rr.allreduce_(own)) if ODD_ONE else (lambda: rr.broadcast_(own, 0))
    assert_mismatch(call, "collectives", "broadcast", "allreduce")
    call = rr.barrier if ODD_ONE else lambda: rr.allgather(own)
    assert_mismatch(call, "collectives", "allgather", "barrier")


def test_different_groups():
    group = [np.ones(3), np.ones(5 if ODD_ONE else 4), np.ones(2)]
    shown = ["tensor 1 is float64 (4,)", "tensor 1 is float64 (5,)"]
    assert_mismatch(lambda: rr.grouped_allreduce_(group), "shapes", *shown)
    group = [np.ones(3)] * (3 if ODD_ONE else 2)
    assert_mismatch(lambda: rr.grouped_allreduce(group), "numbers", "2 tensors", "3 tensors")


def test_different_row_shapes():
    own = np.ones((2, 4 if ODD_ONE else 3))
    assert_mismatch(lambda: rr.allgather(own), "shapes", "(*, 3)", "(*, 4)")


def test_conversion_for_an_average_hides_no_difference():
    own = np.ones(3, np.int32 if ODD_ONE else np.float64)
    assert_mismatch(lambda: rr.allreduce(own), "data types", "float64", "int32")


def test_different_scales_and_compression():
    own, scale = np.ones(3), 2 if ODD_ONE else 3
    call = lambda: rr.allreduce_(own, prescale_factor=scale)  # noqa: E731
    assert_mismatch(call, "prescale", "prescale 3.0", "prescale 2.0")
    compression = rr.Compression.fp16 if ODD_ONE else rr.Compression.none
    call = lambda: rr.allreduce_(own, compression=compression)  # noqa: E731
    assert_mismatch(call, "data types", "float64", "float16")
    assert (own == 1).all()


@pytest.mark.parametrize("name", [None, "g"])
def test_a_refusal_on_one_rank_raises_on_the_others(name):
    own = np.ones(4, np.float32)
    own.flags.writeable = not ODD_ONE
    for _ in range(3):
        with pytest.raises(
            ValueError if ODD_ONE else rr.MismatchError, match="read-only"
        ) as caught:
            rr.allreduce_(own, name=name)
    refusal = f"rank 1 on {odd_host()}: allreduce was refused"
    assert ODD_ONE or refusal in str(caught.value)
    assert rr.allreduce(own, op=rr.Sum, name=name).tolist() == [rr.size()] * 4


def test_a_root_that_cannot_pickle_raises_everywhere():
    with pytest.raises(TypeError if ODD_ONE else rr.MismatchError, match="cannot be pickled"):
        rr.broadcast_object((n for n in ()), root_rank=1)
    assert_job_still_works()
