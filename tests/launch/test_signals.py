"""Signals to ringrun reach each rank's handler once, and leave it time to save its work.

A job that must end early has a grace period that is longer than the test's own time limit.
"""

import os
import signal
import time

import numpy as np
import psutil
import pytest
from terminals import in_a_terminal

from jobs import KINDS, environment, eventually, finish, python, ringrun, start, thorough

each_kind = pytest.mark.parametrize("mpi", KINDS)
FOR_EVER = ["--grace-period", 600]
READY = "\nrr.barrier()\nrr.rank() or print('ready')\n"
SAVING = f"""
import signal, subprocess
def save(number, _):
    got.append(number)
    if len(got) == 1:
        time.sleep(2)
        total = rr.allreduce(np.full(100_000, rr.rank() + 1), op=rr.Sum)
        np.save(f"{{os.environ['FOLDER']}}/{{rr.rank()}}", total)
        print("saved after", *got, "and the loader's status is", loader.poll())
        sys.exit()
got, loader = [], subprocess.Popen(["sleep", "600"])
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, save)
rr.init(){READY}time.sleep(600)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDER", str(tmp_path))


def ready(source, mpi, *words):
    job = start([*ringrun(2, mpi), *(words or FOR_EVER), *python(source)], environment(mpi))
    assert job.stdout.readline() == "ready\n", finish(job)
    return job


def assert_saved(lines, number, folder):
    assert lines.count(f"saved after {number:d} and the loader's status is None") == 2, lines
    assert [set(np.load(folder / f"{rank}.npy")) for rank in (0, 1)] == [{3}, {3}]


@each_kind
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), thorough(signal.SIGUSR1, 0)])
def test_a_handler_gets_to_write_a_checkpoint(mpi, number, status, tmp_path):
    job = ready(SAVING, mpi)
    job.send_signal(number)
    result = finish(job, 120)
    assert result.status == status
    assert_saved(result.stdout.splitlines(), number, tmp_path)


@each_kind
def test_so_it_does_after_ctrl_c(mpi, tmp_path):
    command = [*ringrun(2, mpi), *FOR_EVER, *python(SAVING)]
    with in_a_terminal(command, mpi) as (process, keyboard, read_until):
        read_until(b"ready\r\n")  # Ctrl-C drops what the terminal has not shown yet.
        os.write(keyboard, b"\x03")
        screen = read_until()
    assert (process.returncode, screen[-1]) == (130, "ringrun: stopped by SIGINT")
    assert_saved([line.removeprefix("^C") for line in screen], signal.SIGINT, tmp_path)


def test_a_wrapper_script_neither_takes_the_signal_nor_goes_on(tmp_path):
    job = ready(SAVING, "no mpi", *FOR_EVER, "sh", "-c", '"$@"; sleep 600', "sh")
    job.terminate()
    assert_saved(finish(job, 120).stdout.splitlines(), signal.SIGTERM, tmp_path)


def test_a_program_with_a_session_of_its_own(tmp_path):
    job = ready("os.setsid()\n" + SAVING.replace("sys.exit()", "sys.exit(loader.kill())"), "no mpi")
    job.terminate()
    assert_saved(finish(job, 120).stdout.splitlines(), signal.SIGTERM, tmp_path)


def test_a_reader_that_ends_with_the_signal_costs_no_checkpoint(tmp_path):
    job = ready(SAVING.replace("time.sleep(2)", "print('saving'); time.sleep(4)"), "no mpi")
    job.stdout.close()
    job.terminate()
    assert job.wait(120) == 143
    job.stderr.close()
    assert sorted(os.listdir(tmp_path)) == ["0.npy", "1.npy"]


def test_ctrl_c_reaches_the_command_of_os_system():
    job = ready("rr.init()\nos.system('echo ready; sleep 600')", "no mpi")
    assert job.stdout.readline() == "ready\n"
    job.send_signal(signal.SIGINT)
    assert finish(job, 120).status == 130


def test_a_signal_to_all_of_the_jobs_processes_counts_once(tmp_path):
    job = ready(SAVING, "no mpi")
    for process in psutil.Process(job.pid).children(recursive=True):
        process.name() == "sleep" or process.terminate()
    job.terminate()
    assert_saved(finish(job, 120).stdout.splitlines(), signal.SIGTERM, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(("mpi", "to_all"), [*((mpi, False) for mpi in KINDS), ("no mpi", True)])
def test_one_rank_may_save_after_the_others_have_failed(mpi, to_all):
    source = f"""
import signal
def save(*_):
    time.sleep(7 * (rr.rank() == 0))
    print("saved") if rr.rank() == 0 else sys.exit(1)
    sys.exit()
rr.init()
rr.rank() == 2 or signal.signal(signal.SIGTERM, save){READY}time.sleep(600)
"""
    job = start([*ringrun(3, mpi), *FOR_EVER, *python(source)], environment(mpi))
    assert job.stdout.readline() == "ready\n"
    for process in psutil.Process(job.pid).children(recursive=True) * to_all:
        process.terminate()
    job.terminate()
    result = finish(job, 120)
    assert (result.status, result.stdout) == (143, "saved\n")
    assert "waiting for rank 0, for the --grace-period of 600 s" in result.stderr


@each_kind
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_without_handlers_does_not_use_the_grace_period(mpi, number):
    job = ready(f"rr.init(){READY}time.sleep(600 * rr.rank())\nrr.barrier()", mpi)
    job.send_signal(number)
    result = finish(job, 120)
    assert result.status == 128 + number
    assert result.stderr.count("KeyboardInterrupt") == 2 * (number == signal.SIGINT)
    assert result.stderr.endswith(f"ringrun: stopped by {number.name}\n")


STUBBORN = f"""
import signal
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print("got", number))
rr.init(){READY}time.sleep(600)
"""


@each_kind
def test_sigusr1_ends_nothing_and_a_second_ctrl_c_ends_all(mpi):
    job = ready(STUBBORN, mpi)
    for number in (signal.SIGUSR1, signal.SIGUSR1, signal.SIGINT):
        job.send_signal(number)
        assert [job.stdout.readline() for _ in range(2)] == [f"got {number:d}\n"] * 2
    job.send_signal(signal.SIGINT)
    result = finish(job, 120)
    assert (result.status, result.stdout) == (130, "")
    assert result.stderr.endswith("the ranks were ended by another SIGINT\n")


@pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
def test_the_grace_period_ends(mpi):
    job = ready(STUBBORN, mpi, "--grace-period", 1)
    job.terminate()
    time.sleep(0.3)
    job.terminate()
    result = finish(job, 120)
    assert (result.status, result.stdout) == (143, "got 15\n" * 2)
    assert result.stderr.endswith("rank 0, 1 did not end within the --grace-period of 1 s\n")


@each_kind
def test_ctrl_z_suspends_the_ranks_too(mpi):
    job = ready(f"rr.init(){READY}time.sleep(600)", mpi)
    family = [top := psutil.Process(job.pid), *top.children(recursive=True)]
    for number, stopped in ((signal.SIGTSTP, 3), (signal.SIGCONT, 0)):
        job.send_signal(number)
        assert eventually(lambda n=stopped: [p.status() for p in family].count("stopped") == n)
    job.terminate()
    assert finish(job, 120).status == 143
