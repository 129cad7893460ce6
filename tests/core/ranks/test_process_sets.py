import contextlib
import threading

import numpy as np
import pytest

import ringreduce as rr

from support import (
    COMM,
    RANK,
    SIZE,
    assert_job_still_works,
    needs_mpi,
    one_weight,
    only_on,
    several_ranks,
)


@contextlib.contextmanager
def added(*descriptions):
    sets = [rr.add_process_set(description) for description in descriptions]
    yield sets
    assert all(rr.remove_process_set(process_set) for process_set in sets)


def test_the_global_set():
    whole = rr.global_process_set
    assert (whole.process_set_id, whole.ranks) == (0, list(range(SIZE)))
    assert (whole.rank(), whole.size(), whole.included()) == (RANK, SIZE, True)
    assert not rr.remove_process_set(whole)


@several_ranks
def test_every_collective_on_all_but_rank_0():
    members = list(range(1, SIZE))
    with added(members[::-1]) as (rest,):
        assert (rest.ranks, rest.size(), rest.included()) == (members, SIZE - 1, RANK != 0)
        if RANK == 0:
            assert rest.rank() is None
            with pytest.raises(ValueError, match="rank 0 is not a member"):
                rr.barrier(process_set=rest)
        else:
            on = {"process_set": rest}
            own = np.full(SIZE - 1, RANK)
            assert rest.rank() == RANK - 1
            assert (rr.allreduce(np.full(99_999, RANK), **on) == np.mean(members)).all()
            assert rr.reducescatter(own, op=rr.Sum, **on).tolist() == [sum(members)]
            assert rr.allgather(RANK, **on).tolist() == members
            assert rr.alltoall(own, **on).tolist() == rr.allgather_object(RANK, **on) == members
            for root in members:
                assert rr.broadcast(own, root, **on)[0] == root
                assert rr.broadcast_object(RANK, root, **on) == root
            with pytest.raises(ValueError, match="invalid root rank 0"):
                rr.broadcast(own, 0, **on)

            w, optimizer = one_weight(**on)
            for _ in range(RANK):
                optimizer.step([1.0], samples=1)
            assert optimizer.join() == SIZE - 1
            assert w == pytest.approx(1 - SIZE)
        assert_job_still_works()
    assert (rest.process_set_id, rest.included(), rest.size()) == (None, None, None)
    with pytest.raises(ValueError, match="not registered"):
        rr.barrier(process_set=rest)
    assert not rr.remove_process_set(rest)


@only_on(3)
def test_overlapping_sets_in_a_cycle_do_not_deadlock():
    with added([0, 1], [1, 2], [0, 2]) as pairs:
        mine = [pairs[RANK], pairs[RANK - 1]]
        arrays = [np.full(500_000, RANK) for _ in mine]
        calls = [{"op": rr.Sum, "name": "same", "process_set": pair} for pair in mine]
        first = threading.Thread(target=rr.allreduce_, args=[arrays[0]], kwargs=calls[0])
        first.start()
        rr.allreduce_(arrays[1], **calls[1])
        first.join()
        assert [set(array) for array in arrays] == [{sum(pair.ranks)} for pair in mine]


@only_on(4)
def test_errors_name_the_jobs_ranks():
    with added([1, 3]) as (odd,):
        if odd.included():
            with pytest.raises(rr.MismatchError, match=r"rank 1 on .*=1\).*\n.*rank 3 on .*=3\)"):
                rr.broadcast(1, RANK, process_set=odd)


@several_ranks
@needs_mpi
def test_sets_from_communicators():
    from mpi4py import MPI

    halves = COMM.Split(RANK % 2)
    with added(halves) as (half,):
        assert half.ranks == list(range(RANK % 2, SIZE, 2))
        assert len(set(rr.allgather_object(half.process_set_id))) == 2
        assert rr.allreduce(RANK, op=rr.Sum, process_set=half) == sum(half.ranks)
    with added(COMM.Split(MPI.UNDEFINED if RANK else 0), [1]) as (first, second):
        assert first.included() == (RANK == 0)
        assert len(set(rr.allgather_object(second.process_set_id))) == 1


@several_ranks
def test_mistakes():
    with pytest.raises(rr.MismatchError, match=r"rank 1 on \S+ passed \[1\]"):
        rr.add_process_set([RANK])
    with pytest.raises(ValueError if RANK == 1 else rr.MismatchError, match="has rank 99"):
        rr.add_process_set([99 if RANK == 1 else 0])
    for ranks in ([], [0, 0], [-1]):
        with pytest.raises(ValueError, match="rank"):
            rr.add_process_set(ranks)
    with added([0], [1]) as sets:
        for duplicate in ([0], sets[0], range(SIZE)):
            with pytest.raises(ValueError, match="duplicate process set"):
                rr.add_process_set(duplicate)
        with pytest.raises(rr.MismatchError, match="remove_process_set"):
            rr.remove_process_set(sets[RANK == 1])
    assert_job_still_works()


@only_on(3)
def test_the_limit_on_sets(monkeypatch):
    monkeypatch.setattr("ringreduce.job.job._MOST_PROCESS_SETS", 2)
    with added([0], [1]), pytest.raises(ValueError, match="limit is 2 process sets"):
        rr.add_process_set([2])
