"""`ringreduce.run`, called from a process with threads and a stdout that is no file."""

import contextlib
import io
import os
import sys
import threading

import numpy as np
import pytest

import ringreduce as rr

from jobs import KINDS, environment, run


@pytest.fixture(params=KINDS)
def no_mpi(request, monkeypatch):
    for name, value in environment(request.param).items():
        monkeypatch.setenv(name, value)
    return request.param == "no mpi"


def test_results_come_by_rank_and_output_reaches_a_notebook(no_mpi):
    data = np.arange(500_000)

    def work(scale, *, offset):
        rr.init()
        print("é", rr.rank())
        return rr.rank(), rr.allreduce(data * scale, op=rr.Sum) + offset

    with contextlib.redirect_stdout(io.StringIO()) as cell:
        results = rr.run(work, (2,), {"offset": 1}, np=3, no_mpi=no_mpi)
    assert [rank for rank, _ in results] == [0, 1, 2]
    assert all(np.array_equal(total, 6 * data + 1) for _, total in results)
    assert sorted(cell.getvalue().splitlines()) == [f"[{rank}] é {rank}" for rank in range(3)]


def test_the_first_exception_is_raised_with_its_traceback(no_mpi):
    def read_labels():
        raise KeyError("label")

    def work():
        rr.init()
        read_labels() if rr.rank() == 1 else rr.barrier()

    with pytest.raises(KeyError, match="label") as caught:
        rr.run(work, num_proc=2, no_mpi=no_mpi)
    assert f"from rank 1 on {os.uname().nodename}" in str(caught.value.__cause__)
    assert "in read_labels" in str(caught.value.__cause__)


def test_an_exception_that_cannot_be_pickled_and_a_crash():
    def unpicklable():
        raise ValueError(threading.Lock())

    with pytest.raises(rr.RingReduceError, match="ValueError: <unlocked") as caught:
        rr.run(unpicklable)
    assert "in unpicklable" in str(caught.value.__cause__)
    with pytest.raises(rr.RingReduceError, match=r"rank 0 on .* killed by SIGABRT"):
        rr.run(os.abort)
    with pytest.raises(rr.RingReduceError, match="exited before its function returned"):
        rr.run(sys.exit)


def test_a_script_needs_no_guard_and_finds_its_own_modules(tmp_path):
    (tmp_path / "helper.py").write_text("import os\ndef work(): return os.environ['HOROVOD_RANK']")
    script = tmp_path / "script.py"
    script.write_text("import helper, ringreduce\nprint(ringreduce.run(helper.work, np=2))")
    assert run([sys.executable, script]).succeeded().stdout == "['0', '1']\n"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"np": 0}, ValueError, "whole number from 1"),
        ({"np": 2, "num_proc": 3}, ValueError, "only one"),
        ({"np": 3, "hosts": "localhost:2"}, ValueError, "2 slots"),
        ({"hosts": "a", "hostfile": "f"}, ValueError, "not both"),
        ({"hosts": ["a"]}, TypeError, "must be a string"),
        ({"np": 1, "min_np": 2}, ValueError, "must be in that order"),
        ({"ranks": 2}, TypeError, "unexpected keyword argument 'ranks'"),
        ({"args": [threading.Lock()]}, TypeError, "cannot be pickled"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        rr.run(print, **options)
