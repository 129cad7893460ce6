"""A process can outlive its job: it closes one that has failed, and opens another."""

import re

import pytest

from jobs import KINDS, LINKS, run_program, thorough

# Rank 1 stays away from a large allreduce, and a subset's, until rank 0 has given up on both.
FAIL = """
    from pathlib import Path
    from ringreduce.job.lifecycle import current_job

    GIVEN_UP = Path(os.environ["FOLDER"], "given up")

    def wait_until_given_up():
        while not GIVEN_UP.exists():
            time.sleep(0.01)

    def open_job(timeout):
        os.environ["RINGREDUCE_TIMEOUT"] = str(timeout)
        rr.init()
        return current_job()

    def fail_and_close(job):
        rr.barrier()
        assert job.failure is None
        if rr.rank() == 1:
            wait_until_given_up()
        else:
            try:
                rr.allreduce(np.ones(1 << 20))
            except rr.StallError:
                if rr.rank() == 0:
                    GIVEN_UP.touch()
        try:
            rr.barrier()
            sys.exit("the failed job went on")
        except rr.RingReduceError:
            assert "gave up after" in job.failure or "has left the job" in job.failure
        rr.shutdown()
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))


@pytest.mark.parametrize("mpi", ["openmpi", thorough("mpich"), "no mpi"])
@pytest.mark.parametrize("link", LINKS)
def test_a_second_job_reduces_after_the_first_has_failed(mpi, link):
    source = """
    fail_and_close(open_job(timeout=2))
    job = open_job(timeout=120)
    pair = rr.add_process_set([0, 2])
    for length in (1, 1 << 20):
        assert (rr.allreduce(np.full(length, rr.rank() + 1), op=rr.Sum) == 6).all()
    assert not pair.included() or rr.allreduce(rr.rank(), process_set=pair) == 1
    assert job.failure is None
    """
    assert run_program(FAIL + source, 3, mpi, **LINKS[link]).succeeded().stderr == ""


@pytest.mark.parametrize("mpi", KINDS)
def test_a_late_rank_is_told_that_another_has_left_the_failed_job(mpi):
    """Without that it would wait out its own deadline, which is longer than this test's."""
    source = """
    job = open_job(timeout=600 if int(os.environ["HOROVOD_RANK"]) else 2)
    if rr.rank() == 1:
        wait_until_given_up()
    try:
        rr.allreduce(np.ones(1 << 20))
    except rr.StallError:
        rr.shutdown()
        GIVEN_UP.touch()
    except rr.RankLostError as error:
        print(error)
        rr.shutdown()
    open_job(timeout=120)
    assert rr.allreduce(1, op=rr.Sum) == 2
    """
    printed = run_program(FAIL + source, 2, mpi).succeeded().stdout
    assert re.search(r"rank 0 .*has left the job, which had failed there", printed)


def test_a_kept_optimizer_is_known_in_a_later_job_although_one_rank_made_a_spare():
    source = """
        def make():
            return rr.DistributedOptimizer(rr.optim.SGD([np.zeros(1)], lr=1))

        rr.init()
        spare = rr.rank() == 1 and make()
        kept = make()
        kept.step([[2]])
        rr.shutdown()
        rr.init()
        if rr.rank() == 0:
            kept.step([[2]])
        rr.join()
        assert kept.global_step == 2 and not (spare and spare.global_step)
    """
    run_program(source).succeeded()


def test_optimizers_pair_up_although_ranks_got_unequally_far_in_the_failed_job():
    source = """
    def make():
        return rr.DistributedOptimizer(rr.optim.SGD([np.zeros(1)], lr=1))

    job = open_job(timeout=2)
    kept = make()
    kept.step([[2]])
    if rr.rank() == 0:  # Only this rank gets as far as making and using another.
        extra = rr.DistributedOptimizer(rr.optim.SGD([np.zeros(1)], 1), backward_passes_per_step=2)
        extra.step([[0]])
    fail_and_close(job)

    open_job(timeout=120)
    new, idle = make(), make()
    for optimizer in (new, kept):
        optimizer.step([[2 * rr.rank()]])
    if rr.rank() == 0:
        idle.step([[2]])
    rr.join()
    assert [each.optimizer.params[0][0] for each in (new, kept)] == [-1, -3]
    assert [each.global_step for each in (new, kept, idle)] == [1, 2, 1]
    """
    run_program(FAIL + source).succeeded()


def test_the_process_still_ends_the_launch_if_the_second_job_leaves_a_rank_out():
    """MPI_Finalize would wait for that rank for ever."""
    source = """
        os.environ["RINGREDUCE_TIMEOUT"] = "2"
        rr.init()
        time.sleep(600 * rr.rank())
        try:
            rr.barrier()
        except rr.StallError:
            rr.shutdown()
        rr.init([0])
        print(rr.allreduce(3.0))
    """
    assert run_program(source).failed().stdout == "3.0\n"
