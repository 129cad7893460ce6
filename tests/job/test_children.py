"""Processes that a rank starts, as data loaders do."""

import pytest

from jobs import LINKS, environment, python, ringrun, run, run_program, thorough

SCRIPT = """
import multiprocessing, os, subprocess, sys
import numpy as np
import ringreduce as rr

rr.init()  # a spawned child runs this too


def load(_):
    rr.init()
    try:
        rr.allreduce(1.0)
    except rr.RingReduceError as error:
        assert f"is a child of rank {rr.rank()} on" in str(error)
        return rr.rank(), rr.size(), rr.local_rank(), rr.shard(4).tolist()


if __name__ == "__main__" and sys.argv[1:] == ["child"]:
    print(load(0))
elif __name__ == "__main__":
    expected = (rr.rank(), 2, rr.rank(), [rr.rank(), rr.rank() + 2])
    in_flight = rr.allreduce_async(np.ones(1_000_000), op=rr.Sum, name="in flight")
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(load, [0]) == [expected]
            rr.barrier()
    printed = subprocess.check_output([sys.executable, __file__, "child"], text=True)
    assert printed == f"{expected}\\n"
    for status in (0, 3):
        if (pid := os.fork()) == 0:
            rr.shutdown()
            sys.exit(status)  # with exit handlers and all
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status
    assert (rr.synchronize(in_flight) == 2).all()
    assert (rr.allreduce(np.ones(1_000_000), op=rr.Sum) == 2).all()
"""


@pytest.mark.parametrize("mpi", ["openmpi", thorough("mpich"), "no mpi"])
@pytest.mark.parametrize("link", LINKS)
def test_children_know_their_rank_and_disturb_nothing(mpi, link, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [*ringrun(2, mpi), "python", tmp_path / "train.py"]
    result = run(command, environment(mpi, **LINKS[link]), timeout=120).succeeded()
    assert "ringreduce" not in result.stderr


@pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
def test_a_child_started_before_init_does_not_become_the_rank(mpi):
    source = f"""
        import multiprocessing
        os.environ["RANK"] = "7"
        context = multiprocessing.get_context("fork" if {mpi == "no mpi"} else "spawn")
        child = context.Process(target=rr.init)
        child.start()
        child.join()
        rr.init()
        assert child.exitcode == 1 and rr.allreduce(1, op=rr.Sum) == 2
    """
    assert "Call init() in the rank first" in run_program(source, 2, mpi).succeeded().stderr


def test_a_child_of_a_process_that_is_alone_may_call_init():
    source = """
        import multiprocessing
        child = multiprocessing.Process(target=rr.init)
        child.start(), child.join(), sys.exit(child.exitcode)
    """
    run(python(source), environment(RANK="0", WORLD_SIZE="1")).succeeded()
