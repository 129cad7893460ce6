"""Backup workers and bounded staleness. Ranks are held back by messages, not by the clock."""

import gc
import threading
import time

import numpy as np
import pytest

import ringreduce as rr

from support import (
    COMM,
    RANK,
    SIZE,
    assert_job_still_works,
    assert_same_bits_everywhere,
    bfloat16,
    in_turn,
    needs_mpi,
    notices,
    one_weight,
    only_on,
    settings,
    several_ranks,
)

pytestmark = several_ranks
LAST = SIZE - 1
BACKUP = {"replicas_to_aggregate": max(1, LAST)}
ASYNC = {"replicas_to_aggregate": 1, "max_staleness": 10**6}


def train_until(steps, opt, gradient=1.0):
    while opt.global_step < steps:
        opt.step([gradient])


def test_an_update_is_the_average_over_those_that_took_part():
    w, opt = one_weight(**BACKUP)
    if RANK != LAST:
        assert opt.step([2.0 * RANK + 2])
        assert (w, opt.global_step) == (pytest.approx(-SIZE), 1)
    COMM.Barrier()
    if RANK == LAST:
        assert (w, opt.global_step) == (0, 0)  # nothing changes while it computes
        assert opt.step([1000.0])
        assert (w, opt.global_step, opt.dropped_gradients) == (pytest.approx(-SIZE), 1, 1)
    opt.flush()
    assert (opt.global_step, opt.dropped_gradients) == (1, 1)
    assert_same_bits_everywhere(w)


@pytest.mark.parametrize(("updates_meanwhile", "dropped"), [(2, 0), (3, 0), (4, 1)])
def test_a_gradient_is_dropped_only_past_max_staleness(updates_meanwhile, dropped):
    w, opt = one_weight(replicas_to_aggregate=1, max_staleness=3)
    in_turn((0, lambda: train_until(updates_meanwhile, opt)), (LAST, lambda: opt.step([100.0])))
    opt.join()
    assert (opt.global_step, opt.dropped_gradients) == (updates_meanwhile + 1 - dropped, dropped)
    assert w == -updates_meanwhile - 100 * (1 - dropped)


def test_a_late_rank_follows_the_schedule_through_every_update():
    w = np.zeros(())
    opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=lambda step: 10.0**step), **ASYNC)
    in_turn((0, lambda: train_until(3, opt)), (LAST, lambda: opt.step([2.0])))
    opt.flush()
    assert (w, opt.global_step) == (-2111, 4)


@only_on(3)
@pytest.mark.parametrize(
    ("options", "samples", "expected"), [({}, [1, 3], 7), ({"op": rr.Sum}, [None, None], 12)]
)
def test_samples_and_sums(options, samples, expected):
    w, opt = one_weight(**BACKUP, **options)
    if RANK != LAST:
        opt.step([4.0 * RANK + 4], samples=samples[RANK])
    COMM.Barrier()
    opt.flush()
    assert w == -expected


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.complex64])
@pytest.mark.parametrize("compression", [rr.Compression.none, rr.Compression.fp16])
def test_other_types_and_missing_gradients(dtype, compression):
    params = {"a": np.zeros(5000, dtype), "b": np.ones((2, 2)), "steps": np.arange(2)}
    sgd = rr.optim.SGD(params, lr=1)
    opt = rr.DistributedOptimizer(sgd, compression=compression, **ASYNC)
    in_turn((0, lambda: opt.step({"a": np.full(5000, 8192.0)})), (LAST, lambda: opt.step({})))
    opt.flush()
    assert opt.global_step == 1
    assert (params["a"] == -8192).all()
    assert (params["b"] == 1).all()


@pytest.mark.parametrize("end", ["flush", "join"])
def test_accumulated_passes_count_at_the_end(end):
    w, opt = one_weight(backward_passes_per_step=3, **ASYNC)
    if RANK == 0:
        assert [opt.step([1.0]) for _ in range(5)] == [False, False, True, False, False]
    getattr(opt, end)()
    assert (w, opt.global_step) == (-5, 2)


def test_a_skipped_update_is_skipped_everywhere():
    w, opt = one_weight(skip_nonfinite=True, **ASYNC)
    with notices() as logged:
        if RANK == LAST:
            assert [opt.step([each]) for each in (1.0, np.nan, 1.0)] == [True, False, True]
        opt.join()
    assert (w, opt.global_step, opt.skipped_steps) == (-2, 2, 1)
    assert len(logged) == 1
    assert f"global step 1: the gradient of parameter 0 is not finite for rank {LAST}" in logged[0]


@pytest.mark.parametrize("bare", [False, True])
def test_ranks_that_have_joined_leave_the_quorum_and_keep_up(bare):
    with settings(backlog_mb=1):
        w = np.zeros(40_000)  # three updates fill the backlog
        opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), **BACKUP)
    if RANK == LAST:
        train_until(8, opt, np.ones_like(w))
        assert rr.allreduce(1, op=rr.Sum) == 1
    assert (rr.join() if bare else opt.join()) == LAST
    assert opt.global_step == 8
    assert (w == -8).all()


@needs_mpi
def test_the_others_wait_once_a_backlog_is_full():
    with settings(backlog_mb=1, stall_warning=0.3):
        w = np.zeros(40_000)
        opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), **ASYNC)
    with notices() as logged:
        if RANK == 0:
            train_until(3, opt, np.ones_like(w))

            def release_once_stalled():
                while not logged:
                    time.sleep(0.01)
                for rank in range(1, SIZE):
                    COMM.send(opt.global_step, rank)

            (helper := threading.Thread(target=release_once_stalled)).start()
            train_until(5, opt, np.ones_like(w))
            helper.join()
        else:
            assert COMM.recv(source=0) == 3
        opt.join()
    assert "RINGREDUCE_BACKLOG_MB" in logged[0]
    assert (w == -5).all()


def test_a_rank_whose_gradients_are_always_dropped_is_named_once():
    _, opt = one_weight(replicas_to_aggregate=1)
    with notices() as logged:
        for _ in range(12):
            in_turn((0, lambda: opt.step([1.0])), (LAST, lambda: opt.step([1.0])))
        opt.join()
    assert (opt.global_step, opt.dropped_gradients) == (12, 12)
    (notice,) = logged
    assert notice.startswith(f"rank {LAST} on ")
    assert "last 10 gradients have been dropped, so its data is not being learnt" in notice


def test_so_is_one_that_ends_without_having_been_used():
    _, opt = one_weight(replicas_to_aggregate=1)
    with notices() as logged:
        in_turn((0, lambda: opt.step([1.0])), (LAST, lambda: opt.step([1.0])))
        opt.join()
    assert len(logged) == 1
    assert "its only gradient has been dropped" in logged[0]


@pytest.mark.parametrize("spoilt_at", [0, 50])
def test_replicas_are_compared_step_for_step(spoilt_at):
    w, opt = one_weight(**ASYNC)
    with notices() as logged:
        if spoilt_at:
            in_turn((0, lambda: train_until(spoilt_at, opt)), (LAST, lambda: opt.step([1.0])))
        w += RANK == LAST
        in_turn((0, lambda: train_until(spoilt_at + 60, opt)))
        opt.join()
    (notice,) = logged
    assert f"not equal at global step {63 if spoilt_at else 0}. Parameter 0 differs" in notice


def test_a_join_does_not_cover_up_a_difference():
    w, opt = one_weight(**ASYNC)
    with notices() as logged:
        in_turn((0, lambda: train_until(3, opt)), (LAST, lambda: opt.step([1.0])))
        w *= 0.5 if RANK == LAST else 1
        opt.join()
    (notice,) = logged
    assert "not equal at global step 4. Parameter 0 differs" in notice


def test_a_schedule_need_not_go_beyond_the_last_update():
    w = np.zeros(())
    opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=[1, 10].__getitem__), **BACKUP)
    train_until(2, opt)
    with notices():
        opt.join()
    assert w == pytest.approx(-11)


def test_two_optimizers_take_turns_only_with_a_flush_between():
    (w, first), (v, second) = one_weight(**ASYNC), one_weight(**ASYNC)
    first.step([1.0])
    for call in (lambda: second.step([1.0]), second.flush):
        with pytest.raises(ValueError, match="could wait for each other"):
            call()
    first.flush()
    second.step([1.0])
    first.join(second)
    assert (w, v) == pytest.approx((-first.global_step, -second.global_step))
    assert min(first.global_step, second.global_step) > 0


def test_training_resumes_from_one_ranks_checkpoint():
    _, before = one_weight()
    train_until(7, before)
    w, opt = one_weight(**ASYNC)
    if RANK == 0:
        opt.load_state_dict(before.state_dict())
    rr.broadcast_optimizer_state(opt, root_rank=0)
    in_turn((LAST, lambda: train_until(9, opt)))
    if RANK == LAST:
        with pytest.raises(ValueError, match=r"Call optimizer.flush\(\) on every rank first"):
            opt.load_state_dict(before.state_dict())
    opt.flush()
    assert (w, opt.global_step) == (-2, 9)
    opt.load_state_dict(before.state_dict())
    in_turn((0, lambda: train_until(8, opt)))
    opt.join()
    assert (w, opt.global_step) == (-3, 8)


@pytest.mark.parametrize("fault", ["broadcast_optimizer_state", "number of samples"])
def test_an_offer_that_does_not_fit_the_others_is_refused(fault):
    w, opt = one_weight(**ASYNC)
    in_turn((0, lambda: opt.step([1.0])))
    if RANK == LAST:
        opt.optimizer.global_step += 5 * (fault != "number of samples")
        with pytest.raises(rr.MismatchError, match=fault):
            opt.step([1.0], samples=1 if fault == "number of samples" else None)
    with notices():
        opt.flush()
    assert w == -1


def test_the_learning_rate_changes_only_while_all_ranks_are_at_one_step():
    w, opt = one_weight(**ASYNC)
    if RANK == 0:
        opt.step([1.0])
        opt.optimizer.lr = 2
        with pytest.raises(ValueError, match=r"changed between steps.*function of the global step"):
            opt.step([1.0])
        opt.optimizer.lr = 1
    opt.flush()
    opt.optimizer.lr = 10
    with notices() as logged:
        in_turn((LAST, lambda: opt.step([1.0])))
        opt.join()
    assert (w, logged) == (-11, [])


def test_a_rank_that_fails_to_apply_an_update_goes_no_further():
    _, opt = one_weight(**ASYNC)
    if RANK == 0:
        opt.optimizer.step = lambda grads: 1 / 0
        with pytest.raises(ZeroDivisionError):
            opt.step([1.0])
    error = rr.RingReduceError if RANK == 0 else rr.RankLostError
    with pytest.raises(error, match="from a checkpoint" if RANK == 0 else "rank 0 on"):
        opt.flush()
    rr.join()


def test_a_loop_ends_without_join_and_its_thread_goes_with_the_optimizer():
    def threads():
        return sum(each.name == "ringreduce-board" for each in threading.enumerate())

    w, opt = one_weight(replicas_to_aggregate=1)
    assert threads()
    if RANK == 0:
        train_until(3, opt)
        opt = None
    gc.collect()
    while threads():
        time.sleep(0.01)
    if opt:
        train_until(3, opt)
        with pytest.raises(rr.RankLostError, match=r"rank 0 on \S+ has exited, or has discarded"):
            opt.step([1.0])
    assert w == -3
    rr.join()


def test_on_a_process_set():
    pair = rr.add_process_set([0, LAST]) if SIZE > 2 else rr.global_process_set
    if pair.included():
        w, opt = one_weight(process_set=pair, **ASYNC)
        if RANK == LAST:
            train_until(2, opt)
        opt.join()
        assert w == -2
    rr.remove_process_set(pair)


def test_all_ranks_is_the_default():
    w, opt = one_weight(replicas_to_aggregate=SIZE, max_staleness=2)
    opt.step([2.0 * RANK])
    assert (w, opt.dropped_gradients, opt._relaxed) == (-LAST, 0, None)


def test_mistakes():
    for options, error, message in [
        ({"replicas_to_aggregate": 0}, ValueError, "at least 1"),
        ({"replicas_to_aggregate": SIZE + 1}, ValueError, f"number of ranks, {SIZE}"),
        ({"replicas_to_aggregate": 0.5}, TypeError, "an integer"),
        ({"max_staleness": -1}, ValueError, "at least 0"),
        ({**BACKUP, "max_staleness": RANK}, rr.MismatchError, "max_staleness=1"),
    ]:
        with pytest.raises(error, match=message):
            one_weight(**options)
    with notices() as logged:
        one_weight(max_staleness=2)
    assert ["pass replicas_to_aggregate=1" in each for each in logged] == [True]
    _, opt = one_weight(**ASYNC)
    opt.optimizer.params.append(np.zeros(1))
    with pytest.raises(ValueError, match="parameters have changed"):
        opt.step([1.0, None])
    rr.join()
    assert_job_still_works()
