import numpy as np
import pytest

import ringreduce as rr

from support import (
    DTYPES,
    RANK,
    SIZE,
    assert_job_still_works,
    assert_same_bits_everywhere,
    inputs,
    notices,
    one_weight,
    only_on,
    ops_for,
    several_ranks,
)

LAST = SIZE - 1


def test_epoch_after_epoch_with_unnamed_calls_after():
    for epoch in range(3):
        batches = [(rank + epoch) % SIZE for rank in range(SIZE)]
        for batch in range(batches[RANK]):
            active = sum(count > batch for count in batches)
            assert rr.allreduce(np.full(30_000, SIZE * 1.0))[-1] == active
            assert rr.allreduce(1, op=rr.Sum, name="named") == active
            rr.barrier()
        assert rr.join() == batches.index(LAST)
        assert_job_still_works()


def test_a_joined_rank_gives_each_ops_identity():
    for dtype in DTYPES if RANK == LAST else []:
        own = inputs(dtype, 50)[0]
        for op in set(ops_for(dtype)) - {rr.Average}:
            assert np.array_equal(rr.allreduce(own, op=op), own)
    assert rr.join() == LAST


def test_what_was_submitted_before_joining_counts():
    handle = rr.allreduce_async(RANK + 1, op=rr.Sum, name="early")
    rr.join()
    assert rr.synchronize(handle) == SIZE * (SIZE + 1) // 2


@several_ranks
def test_collectives_that_need_every_rank_raise():
    own = np.ones(SIZE)
    calls = [rr.allgather, rr.reducescatter, rr.alltoall, rr.allgather_object, rr.broadcast_object]
    for call in [*calls, lambda own: rr.broadcast(own, 1)] if RANK else []:
        with pytest.raises(
            rr.MismatchError, match=r"(?s)not supported with Join.*rank 0 on \S+ join"
        ):
            call(own)
    rr.join()
    assert_job_still_works()


@only_on(2)
@pytest.mark.parametrize(("samples", "expected"), [(None, -4), (1, -5)])
def test_3_and_5_batches(samples, expected):
    w, optimizer = one_weight()
    with notices() as logged:
        for epoch in (1, 2):
            for _ in range([3, 5][(RANK + epoch) % 2]):
                optimizer.step([1.0], samples)
            optimizer.join()
            assert (optimizer.global_step, w) == (5 * epoch, expected * epoch)
    assert logged == []


@only_on(4)
def test_one_batch_in_all():
    w = np.zeros((), np.float32)
    optimizer = rr.DistributedOptimizer(rr.optim.SGD([w], lr=0.1))
    if RANK == 2:
        optimizer.step([2.0], samples=1)
    assert optimizer.join() == 2
    assert (optimizer.global_step, w) == (1, np.float32(-0.2))


@pytest.mark.parametrize("seed", range(8))
def test_accumulation_equals_one_process_with_other_calls_between(seed):
    rng = np.random.default_rng(seed)
    w, alone = np.zeros(3), np.zeros(3)
    plain = rr.optim.Adam([alone], lr=0.1)
    optimizer = rr.DistributedOptimizer(rr.optim.Adam([w], lr=0.1), backward_passes_per_step=3)
    for _ in range(2):
        targets = [rng.normal(size=(count, 3)) for count in rng.integers(0, 9, SIZE)]
        for start in range(0, max(map(len, targets)), 3):
            window = np.concatenate([each[start : start + 3] for each in targets])
            plain.step([alone - window.mean(axis=0)])
        for target in targets[RANK]:
            optimizer.step([w - target], samples=1)
            rr.allreduce(1.0)  # as when logging the loss
        optimizer.join()
        assert optimizer.global_step == plain.global_step
        np.testing.assert_allclose(w, alone, rtol=0, atol=1e-9)
        assert_same_bits_everywhere(w)


@only_on(2)
def test_passes_go_to_their_own_optimizer_among_twins():
    (a, first), (b, second) = (one_weight(backward_passes_per_step=2) for _ in range(2))
    for _ in range(RANK + 1):
        first.step([1.0])
        second.step([100.0])
    second.join(first)
    first.flush()
    assert (a, b) == (-1.5, -150)


def test_accumulation_is_in_phase_after_a_bare_join():
    w, optimizer = one_weight(op=rr.Sum, backward_passes_per_step=2)
    for _ in range(3):
        for _ in range(3 + RANK):
            optimizer.step([1.0])
            rr.allreduce(1.0)
        rr.join()
    optimizer.flush()
    assert RANK != LAST or w == -3 * sum(range(3, 3 + SIZE))


def test_an_optimizer_made_on_one_rank_only_disturbs_nothing():
    spare = [rr.DistributedOptimizer(rr.optim.SGD([np.zeros(11)], 1)) for _ in range(RANK + 1)]
    if RANK == LAST:
        assert spare[-1].step([np.ones(11)])
    assert spare[-1].join() == LAST
    assert spare[-1].step([np.ones(11)])


def test_join_copies_what_it_is_given():
    class Scheduler:
        ticks = 0

        def state_dict(self):
            return self.ticks

        def load_state_dict(self, ticks):
            self.ticks = ticks

    (_, first), (w, second) = one_weight(), one_weight(op=rr.Sum)
    scheduler, statistics = Scheduler(), {"seen": np.zeros(1)}
    for _ in range(RANK):
        first.step([1.0])
        second.step([1.0])
        scheduler.ticks += 1
        statistics["seen"] += 1
    first.join(second, scheduler, statistics)
    assert (second.global_step, scheduler.ticks, statistics["seen"]) == (LAST, LAST, LAST)
    assert w == -LAST * SIZE // 2


def test_bare_join_equalizes_every_optimizers_step():
    unrelated = rr.DistributedOptimizer(rr.optim.SGD([np.zeros(7)], 1)) if RANK == 0 else None
    (_, first), (_, second) = one_weight(), one_weight()
    for _ in range(RANK):
        for optimizer in (first, second, second):
            optimizer.step([0.0])
    rr.join()
    assert (first.global_step, second.global_step) == (LAST, 2 * LAST)
    assert first.step([0.0])
    assert unrelated is None or unrelated.global_step == 0


@several_ranks
def test_notices_come_although_rank_0_has_joined():
    _, optimizer = one_weight(skip_nonfinite=True)
    with notices() as logged:
        if RANK != 0:
            optimizer.step([np.nan if RANK == LAST else 1.0])
        optimizer.join()
    (notice,) = logged
    assert f"not finite for rank {LAST} on" in notice
    assert optimizer.skipped_steps == 1
