import io
import os
import signal
import sys

import cloudpickle
import pytest
from pyspark.sql import SparkSession

import ringreduce as rr
import ringreduce.spark

from jobs import eventually, is_running

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def spark():
    builder = SparkSession.builder.master("local[3]").config("spark.ui.enabled", "false")
    with builder.getOrCreate() as session:
        yield session


def test_the_example_gives_the_same_bits_as_under_ringrun(digits):
    train, expected = digits
    assert rr.spark.run(train, num_proc=2) == expected


def test_results_output_and_variables():
    def work(first, *, second):
        rr.init()
        print("hello from", rr.rank())
        total = rr.allreduce(first + second, op=rr.Sum)
        return rr.rank(), rr.local_rank(), total, os.environ["GREETING"]

    out = io.StringIO()
    results = rr.spark.run(work, (1,), {"second": 2}, env={"GREETING": "$x y"}, stdout=out)
    assert results == [(rank, rank, 9, "$x y") for rank in range(3)]
    assert sorted(out.getvalue().splitlines()) == [f"[{n}] hello from {n}" for n in range(3)]


@pytest.mark.parametrize("how", ["raises", "is killed", "loses its task"])
def test_a_failure_is_named_and_nothing_is_left(how, tmp_path, spark):
    def work():
        import psutil

        rr.init()
        (tmp_path / str(os.getpid())).touch()
        rr.barrier()
        if rr.rank() == 1:
            if how == "raises":
                raise KeyError("no such column")
            victim = psutil.Process() if how == "is killed" else psutil.Process().parents()[2]
            victim.send_signal(signal.SIGKILL)
            signal.pause()
        rr.barrier()

    with pytest.raises((KeyError, rr.RingReduceError, RuntimeError)) as caught:
        rr.spark.run(work, num_proc=3)
    if how == "raises":
        assert caught.type is KeyError
        assert "from rank 1 on" in str(caught.value.__cause__)
        assert "in work" in str(caught.value.__cause__)
    else:
        assert caught.match("rank 1 on .* failed first: it was killed by SIGKILL")
    assert len(pids := [int(each.name) for each in tmp_path.iterdir()]) == 3
    assert eventually(lambda: not any(map(is_running, pids)))
    assert eventually(lambda: not spark.sparkContext.statusTracker().getActiveJobsIds())


def test_a_rank_that_exits_without_a_result():
    with pytest.raises(RuntimeError, match="exited before its function returned"):
        rr.spark.run(sys.exit, num_proc=2)


def test_too_few_slots():
    with pytest.raises(RuntimeError, match=r"not started 4 tasks at once within 2 s.* is 3"):
        rr.spark.run(print, num_proc=4, start_timeout=2)
    assert rr.spark.run(abs, (-1,), num_proc=1) == [1]
