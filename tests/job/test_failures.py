"""Every way that a job goes wrong ends in a message that says where.

A rank that is left waiting sleeps for longer than the test's own time limit.
"""

import os
import signal
import socket
import subprocess

import pytest

from jobs import (
    KINDS,
    LINKS,
    MPIS,
    environment,
    eventually,
    is_running,
    mpiexec,
    python,
    ringrun,
    run,
    run_program,
    thorough,
)

HOST = socket.gethostname()
MPI_FIRST = "from mpi4py import MPI"
RECORD_PID = "open(f'{os.environ[\"FOLDER\"]}/{rr.rank()}.pid', 'w').write(str(os.getpid()))"
REDUCE_FOR_EVER = "array = np.ones(1 << 20)\nwhile True: rr.allreduce_(array)"
both_kinds = pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
# These take seconds of waiting, in code that is the same for both.
mpi_if_thorough = pytest.mark.parametrize("mpi", [thorough("openmpi"), "no mpi"])


def pids_in(folder):
    return [int(text) for file in folder.glob("*.pid") if (text := file.read_text())]


def shared_files():
    """Open MPI's launcher clears its own away, in its own time."""
    return {file for file in os.listdir("/dev/shm") if file.startswith(("ringreduce", "mpich"))}


@pytest.fixture
def folder(tmp_path):
    """For RECORD_PID. Afterwards none of those processes and no shared memory may be left."""
    before = shared_files()
    yield tmp_path
    pids = pids_in(tmp_path)
    all_ended = eventually(lambda: not any(map(is_running, pids)))
    for pid in filter(is_running, pids):
        os.kill(pid, signal.SIGKILL)
    assert pids
    assert all_ended
    assert eventually(lambda: shared_files() <= before)


@pytest.mark.parametrize("link", LINKS)
@both_kinds
def test_a_rank_that_ends_normally_is_named(link, mpi):
    source = "rr.init()\nif rr.rank() == 0: rr.allreduce(1.0)"
    result = run_program(source, 2, mpi, **LINKS[link]).failed()
    error = result.stderr.splitlines()[-1]
    for part in (
        "RankLostError",
        "cannot complete allreduce",
        f"rank 1 on {HOST} has exited",
        "join()",
    ):
        assert part in error


@pytest.mark.parametrize(
    ("mpi", "plain", "first", "failure"),
    [
        *((mpi, False, "", "1 / 0") for mpi in KINDS),
        *((mpi, False, MPI_FIRST, "raise SystemExit(3)") for mpi in MPIS),
        ("no mpi", False, "", "sys.exit(3)"),
        *((mpi, True, "", "sys.exit(3)") for mpi in MPIS),
        *((mpi, True, MPI_FIRST, "1 / 0") for mpi in MPIS),
    ],
)
def test_a_failing_rank_ends_the_job(mpi, plain, first, failure):
    source = f"{first}\nrr.init()\nif rr.rank() == 0: {failure}\ntime.sleep(600)"
    launcher = mpiexec(2, mpi) if plain else ringrun(2, mpi)
    result = run([*launcher, *python(source)], environment(mpi), timeout=120).failed()
    assert "ZeroDivisionError" in result.stderr if "/" in failure else result.status == 3
    assert f"rank 0 on {HOST} failed" in result.stderr


@both_kinds
def test_the_first_failure_is_the_one_shown(mpi):
    result = run_program("rr.init()\nsys.exit(3) if rr.rank() == 1 else rr.barrier()", 2, mpi)
    assert result.status == 3
    assert f"rank 1 on {HOST} failed with status 3" in result.stderr


def test_other_threads_do_not_keep_a_failed_job_alive():
    source = """
        import threading
        rr.init()
        threading.Thread(target=time.sleep, args=[600]).start()
        assert rr.rank() == 0
    """
    assert f"rank 1 on {HOST} failed, and its other threads" in run_program(source).failed().stderr


def test_a_child_does_not_keep_a_failed_job_alive():
    source = """
        import multiprocessing
        rr.init()
        multiprocessing.Process(target=time.sleep, args=[600]).start()
        assert rr.rank() == 0
    """
    assert f"rank 1 on {HOST} failed with status 1" in run_program(source).failed().stderr


@pytest.mark.parametrize("mpi", KINDS)
def test_a_killed_rank_is_named(mpi, folder):
    source = f"import signal\nrr.init()\n{RECORD_PID}\nrr.barrier()\n"
    source += "if rr.rank() == 2: signal.setitimer(signal.ITIMER_REAL, 0.3)\n"
    source += (
        f"signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), 9))\n{REDUCE_FOR_EVER}"
    )
    result = run_program(source, ranks=3, mpi=mpi, FOLDER=str(folder)).failed()
    assert "rank 2 " in result.stderr
    assert HOST in result.stderr


def test_a_rank_that_dies_unnoticed_by_the_launcher_is_named():
    # The shell outlives the rank, so the launcher sees nothing wrong.
    wrapper = ["sh", "-c", '"$@"; [ $PMI_RANK = 0 ] || sleep 600', "sh"]
    source = "rr.init()\nrr.barrier()\nos._exit(0) if rr.rank() else rr.barrier()"
    command = [*mpiexec(2, "mpich"), *wrapper, *python(source)]
    result = run(command, environment("mpich"), timeout=60).failed()
    assert f"rank 1 on {HOST} has died" in result.stderr


@pytest.mark.parametrize(
    ("mpi", "link"),
    [thorough("openmpi", "shared memory"), thorough("mpich", "network"), ("no mpi", "network")],
)
@pytest.mark.parametrize("when", ["", "rr.allreduce_async_(array); time.sleep(0.02)"])
def test_a_frozen_rank_is_named(mpi, link, when, folder):
    source = f"""
        rr.init()
        {RECORD_PID}
        array = np.ones(1 << 25)
        rr.barrier()
        if rr.rank() == 1:
            {when}
            os.kill(os.getpid(), {signal.SIGSTOP:d})
        while True:
            rr.allreduce_(array)
    """
    variables = {"RINGREDUCE_TIMEOUT": "5", "FOLDER": str(folder), **LINKS[link]}
    result = run_program(source, ranks=3, mpi=mpi, **variables).failed()
    assert "StallError" in result.stderr
    assert f"rank 1 on {HOST} does not answer" in result.stderr


def test_a_job_that_ends_while_a_rank_waits_in_empty_leaves_no_file(folder):
    source = f"rr.init()\n{RECORD_PID}\n(time.sleep(0.5), 1 / 0) if rr.rank() else rr.empty(9)"
    assert "ZeroDivisionError" in run_program(source, FOLDER=str(folder)).failed().stderr


@pytest.mark.parametrize("mpi", KINDS)
@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_its_launcher(mpi, blow, folder):
    source = f"rr.init()\n{RECORD_PID}\ntime.sleep(600 * rr.rank())\nrr.barrier()"
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]
    in_own_group = ["timeout", 600] * (blow == signal.SIGKILL and mpi == "no mpi")
    command = list(map(str, [*in_background, *ringrun(2, mpi), *in_own_group, *python(source)]))
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(command, env=environment(mpi, FOLDER=str(folder)), **quiet) as launcher:
        started = eventually(lambda: len(pids_in(folder)) == 2)
        launcher.send_signal(blow)
        ended = eventually(lambda: launcher.poll() is not None)
        launcher.kill()
    assert started
    assert ended
    assert launcher.returncode != 0


@pytest.mark.parametrize("seconds", [0.04, 0.5])
def test_an_interrupted_call_leaves_the_array_alone_and_keeps_its_place(seconds):
    source = f"""
        import signal
        from mpi4py import MPI
        rr.init()
        array = np.ones(100_000)
        if rr.rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            try:
                signal.setitimer(signal.ITIMER_REAL, {seconds})
                rr.allreduce_(array, op=rr.Sum)
            except KeyboardInterrupt:
                array[:] = 100
        MPI.COMM_WORLD.Barrier()
        if rr.rank() == 1:
            rr.allreduce_(array, op=rr.Sum)
        rr.barrier()
        assert (array == [100, 2][rr.rank()]).all()
    """
    run_program(source).succeeded()


@pytest.mark.parametrize(
    ("slip", "name"),
    [("rr.allreduce(1, name=7)", None), ("rr.allreduce_async(1, name='g')", "g")],
)
@both_kinds
def test_a_bad_name_on_one_rank_never_shifts_later_calls(slip, name, mpi):
    source = f"""
        rr.init()
        first = rr.allreduce_async(1, name="g")
        try:
            rr.rank() and {slip}
        except (TypeError, ValueError):
            pass
        rr.synchronize(first)
        for step in range(3):
            try:
                print(rr.allreduce(step, name={name!r}))
            except rr.MismatchError:
                pass
    """
    result = run_program(source, 2, mpi).failed()
    assert result.stdout == ""
    assert f"rank 1 on {HOST}: allreduce was refused there with a bad name" in result.stderr


def warnings_in(result):
    return [line for line in result.stderr.splitlines() if "has waited" in line]


@pytest.mark.parametrize("rank_0_waits", [True, False])
@mpi_if_thorough
def test_a_late_rank_is_named_in_one_warning(rank_0_waits, mpi):
    source = f"""
        rr.init()
        rr.barrier()
        time.sleep(4 * (rr.rank() == 1))
        handle = rr.allreduce_async(1, op=rr.Sum, name="loss")
        time.sleep(5 * (rr.rank() == 0 and not {rank_0_waits}))
        assert rr.synchronize(handle) == 3
    """
    result = run_program(source, 3, mpi, RINGREDUCE_STALL_WARNING="1").succeeded()
    (warning,) = warnings_in(result)
    assert "in allreduce 'loss'" in warning
    assert f"rank 1 on {HOST} did not make this call" in warning


def test_ranks_in_different_named_calls_are_shown():
    source = """
        rr.init()
        if rr.rank() == 0:
            handle = rr.allreduce_async(np.ones(2), name="loss")
            while not rr.poll(handle):
                time.sleep(0.01)
        else:
            rr.allgather(np.ones(2), name="accuracy")
    """
    result = run_program(source, RINGREDUCE_STALL_WARNING="1", RINGREDUCE_TIMEOUT="5").failed()
    (warning,) = warnings_in(result)
    for part in ("allreduce 'loss'", "allgather 'accuracy'", f"rank 0 on {HOST}", "rank 1 on"):
        assert part in warning
    assert "StallError" in result.stderr


@both_kinds
def test_the_deadline_ends_the_job_even_if_the_error_is_caught(mpi):
    source = """
        rr.init()
        time.sleep(600 * rr.rank())
        for _ in range(2):
            try:
                rr.barrier()
            except rr.RingReduceError as error:
                print(type(error).__name__, error)
    """
    first, second = run_program(source, 2, mpi, RINGREDUCE_TIMEOUT="2").failed().stdout.splitlines()
    assert first.startswith(f"StallError rank 0 on {HOST} gave up after 2 s in barrier: rank 1 on")
    assert "communication has failed" in second


@pytest.mark.parametrize(
    ("mpi", "cause"), [("mpich", ""), ("no mpi", ": rank 1 has not called it")]
)
def test_init_has_a_deadline(mpi, cause):
    source = "import ringreduce.core.process.ending as c; c._LEAST_TIMEOUT_SECONDS = 0\n"
    source += "time.sleep(600) if os.environ['HOROVOD_RANK'] == '1' else rr.init()"
    result = run_program(source, mpi=mpi, RINGREDUCE_TIMEOUT="3").failed()
    assert f"gave up after waiting 3 s in init(){cause}" in result.stderr


@pytest.mark.parametrize("mpi", KINDS)
def test_a_rank_that_exits_before_init_is_named(mpi):
    source = "sys.exit() if os.environ['HOROVOD_RANK'] == '1' else rr.init()"
    ending = run_program(source, mpi=mpi).failed().stderr.splitlines()[-1]
    assert f"rank 1 on {HOST} has exited without calling init(), in which rank 0" in ending


@pytest.mark.parametrize("mpi", KINDS)
@pytest.mark.parametrize("failure", ["time.sleep(1.5); 1 / 0", "fail_inside_init()"])
def test_a_job_that_fails_at_its_start_leaves_nothing_in_dev_shm(mpi, failure):
    source = f"""
        import ringreduce.job.connector
        def fail_inside_init():
            ringreduce.job.connector.link = lambda *_: os.kill(os.getpid(), 9)
        if os.environ["HOROVOD_RANK"] == "1":
            {failure}
        rr.init()
    """
    private = ["unshare", "--mount"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if run([*private, "mount", "-t", "tmpfs", "none", "/dev/shm"]).status != 0:
        pytest.skip("cannot make a mount namespace here")
    script = 'mount -t tmpfs none /dev/shm; "$@" >&2; echo $?; ls -A /dev/shm'
    command = [*private, "sh", "-c", script, "sh", *ringrun(3, mpi), *python(source)]
    assert run(command, environment(mpi), timeout=120).stdout.split() in (["1"], ["137"])


@pytest.mark.parametrize("mpi", [thorough("openmpi"), "mpich", thorough("no mpi")])
def test_a_rank_that_freezes_after_it_has_left_is_named(mpi, folder):
    source = f"rr.init()\n{RECORD_PID}\nrank = rr.rank()\nrr.shutdown()\n"
    source += f"rank and os.kill(os.getpid(), {signal.SIGSTOP:d})"
    result = run_program(source, 2, mpi, RINGREDUCE_TIMEOUT="1", FOLDER=str(folder)).failed()
    assert f"ringrun: rank 1 on {HOST} has been stopped for" in result.stderr


def test_the_first_process_of_a_container_can_end_itself():
    as_first = ["unshare", "--pid", "--fork"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    if run([*as_first, "true"]).status != 0:
        pytest.skip("cannot make a namespace here")
    source = "from ringreduce.core.process.ending import kill_now\nkill_now('stuck')\nprint('on')"
    result = run([*as_first, *python(source)])
    assert (result.status, result.stdout, result.stderr) == (137, "", "stuck\n")


@pytest.mark.parametrize("mpi", [*map(thorough, MPIS), "no mpi"])
def test_working_on_alone_and_waiting_in_join_are_no_stalls(mpi):
    source = """
        rr.init()
        for _ in range(20 * rr.rank()):
            time.sleep(0.25)
            rr.allreduce(1.0)
        rr.join()
        time.sleep(5 * (rr.rank() == 0))
    """
    result = run_program(source, mpi=mpi, RINGREDUCE_STALL_WARNING="3", RINGREDUCE_TIMEOUT="4")
    assert warnings_in(result.succeeded()) == []


@pytest.mark.parametrize("link", LINKS)
@mpi_if_thorough
def test_idle_and_waiting_ranks_leave_the_cpu_alone(link, mpi):
    source = """
        rr.init()
        rr.barrier()
        before = time.process_time()
        time.sleep(3) if rr.rank() else rr.barrier()
        share = (time.process_time() - before) / 3
        if rr.rank():
            rr.barrier()
        assert share < [0.10, 0.02][rr.rank()], share
    """
    run_program(source, 2, mpi, **LINKS[link]).succeeded()


@pytest.mark.parametrize(("mpi", "link"), [("openmpi", "shared memory"), ("no mpi", "network")])
def test_a_send_needs_only_its_own_two_ranks_and_names_one_that_is_gone(mpi, link):
    source = """
        rr.init()
        if rr.rank() == 1:
            rr.shutdown()
        elif rr.rank() == 2:
            time.sleep(1)
            rr.send(np.ones(1 << 20), 0)
        else:
            rr.recv(array := np.zeros(1 << 20), 2)
            print(array.min())
            rr.recv(array, 1)
    """
    result = run_program(source, 3, mpi, **LINKS[link]).failed()
    assert result.stdout == "1.0\n"
    assert f"rank 1 on {HOST} has exited" in result.stderr.splitlines()[-1]


def test_ranks_that_both_send_first_are_told():
    source = "rr.init()\nrr.send(1.0, 1 - rr.rank())"
    ending = run_program(source, 2, "no mpi", RINGREDUCE_TIMEOUT="1").failed().stderr
    assert "did not make the matching call. Check the ranks and tags" in ending
