"""Jobs that torchrun, Slurm or a plain script starts through environment variables."""

import os
import re
import signal
import socket
import textwrap

import psutil
import pytest

from jobs import (
    environment,
    eventually,
    finish,
    free_port,
    is_running,
    mpiexec,
    python,
    run,
    run_program,
    start,
    thorough,
    torchrun,
)

NO_MPI = {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"}
SUM = "rr.init()\nos.write(1, b'%d\\n' % rr.allreduce(np.ones(1 << 18, int), op=rr.Sum)[-1])\n"
TORCHS_SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
assert total == 2
"""
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", **NO_MPI}


def invitation(size, port):
    return {"WORLD_SIZE": str(size), "MASTER_ADDR": "localhost", "MASTER_PORT": str(port)}


def by_hand(source, size=2, **variables):
    """Start the ranks, the last first. A variable may have a value for each rank."""
    shared, ranks = invitation(size, free_port()) | ON_LOOPBACK, []
    for rank in reversed(range(size)):
        own = {k: v if isinstance(v, str) else v[rank] for k, v in variables.items()}
        ranks.append(start(python(source), environment(**shared | {"RANK": str(rank)} | own)))
    return ranks[::-1]


def results_of(ranks):
    return [finish(rank, 120) for rank in ranks]


@pytest.mark.parametrize(
    "source",
    [SUM, SUM + "rr.shutdown()\nrr.init()", thorough(SUM + TORCHS_SUM), thorough(TORCHS_SUM + SUM)],
    ids=["alone", "twice", "before torch", "after torch"],
)
def test_four_variables_make_a_job(source):
    results = results_of(by_hand(source))
    assert [each.succeeded().stdout for each in results] == ["2\n"] * 2


def test_torchrun_with_a_restart_and_torch_distributed():
    source = f"""
{SUM}
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    rr.barrier()
    sys.exit(3) if rr.rank() else time.sleep(600)
assert (rr.rank(), rr.local_rank()) == (int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]))
{TORCHS_SUM}
import ringreduce.torch as hvd
assert not hvd.mpi_enabled()
"""
    command = [*torchrun(2, "--max-restarts", 1), *python(source)]
    result = run(command, environment(**ON_LOOPBACK), timeout=120).succeeded()
    assert result.stdout == "2\n" * 4
    assert re.search(r"rank 1 on \S+ failed with status 3", result.stderr)


@pytest.mark.thorough
def test_torchrun_counts_before_the_mpiexec_that_started_it():
    command = [*mpiexec(1, "openmpi"), *torchrun(2), *python(SUM)]
    assert run(command, timeout=120).succeeded().stdout == "2\n2\n"


@pytest.mark.thorough
def test_no_rank_outlives_torchrun():
    source = "rr.init()\nrr.barrier()\nrr.rank() or print('ready')\ntime.sleep(600)"
    job = start([*torchrun(2), *python(source)], environment(PYTHONUNBUFFERED="1"))
    assert job.stdout.readline() == "ready\n"
    ranks = [each.pid for each in psutil.Process(job.pid).children()]
    job.kill()
    finish(job, 120)
    assert len(ranks) == 2
    assert eventually(lambda: not any(map(is_running, ranks)))


def test_mpi_counts_before_variables_that_a_script_sets_for_torch():
    env = environment(RANK="0", **invitation(8, 1))
    assert run([*mpiexec(2, "openmpi"), *python(SUM)], env).succeeded().stdout == "2\n2\n"


def test_workers_that_set_their_own_variables_are_ranks(tmp_path):
    source = f"""
        import multiprocessing, os, ringreduce as rr
        def work(rank):
            os.environ.update({invitation(2, free_port())}, RANK=str(rank))
            rr.init()
            assert rr.allreduce(1, op=rr.Sum) == 2
        if __name__ == "__main__":
            workers = [multiprocessing.Process(target=work, args=[rank]) for rank in range(2)]
            [each.start() for each in workers], [each.join() for each in workers]
            print(*(each.exitcode for each in workers))
    """
    assert run(python(textwrap.dedent(source))).succeeded().stdout == "0 0\n"


def test_srun_needs_only_the_masters_address():
    slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": ["0", "1"]}
    ranks = by_hand(SUM, RANK="", WORLD_SIZE="", **slurm)
    assert [each.succeeded().stdout for each in results_of(ranks)] == ["2\n"] * 2


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000", "PMIX_RANK": "0"},
        {"WORLD_SIZE": "1", "RANK": "0"},
    ],
    ids=["srun -n1", "srun --pty bash", "a world of one"],
)
def test_a_process_that_is_alone_starts_no_mpi(variables):
    source = SUM + "assert 'mpi4py' not in sys.modules"
    assert run(python(source), environment(**variables, **NO_MPI)).succeeded().stdout == "1\n"


def test_a_task_of_an_srun_that_was_typed_into_slurms_shell_is_a_rank():
    wrapper = ["sh", "-c", 'SLURM_TASK_PID=$$ "$@"; exit', "sh"]
    env = environment(SLURM_STEP_NUM_TASKS="4", SLURM_PTY_PORT="40000", **NO_MPI)
    assert "one of several ranks" in run([*wrapper, *python(SUM)], env).failed().stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"MASTER_ADDR": "", "MASTER_PORT": ""}, "without MASTER_ADDR and MASTER_PORT"),
        ({"RANK": "2"}, "RANK is '2', but must be a whole number from 0 to 1"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"RINGREDUCE_INTERFACE": "absent0"}, "must be one of .* lo 127.0.0.1"),
    ],
)
def test_variables_that_cannot_work(changes, message):
    env = environment(**invitation(2, free_port()) | {"RANK": "0"} | changes)
    assert re.search(f"RingReduceError: .*{message}", run(python(SUM), env).failed().stderr)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = environment(RANK="0", **invitation(2, taken.getsockname()[1]))
        assert "that MASTER_PORT is free" in run(python(SUM), env).failed().stderr


def test_rank_0_never_comes():
    source = "import ringreduce.core.process.ending as e; e._LEAST_TIMEOUT_SECONDS = 0\n" + SUM
    env = environment(RANK="1", RINGREDUCE_TIMEOUT="1", **invitation(2, free_port()))
    stderr = run(python(source), env).failed().stderr
    assert re.search(r"StallError: rank 1 .* cannot reach rank 0 at 127.0.0.1 port \d+", stderr)


def test_ranks_that_expect_different_sizes():
    for result in results_of(by_hand(SUM, WORLD_SIZE=["2", "3"])):
        assert "Give all the same WORLD_SIZE" in result.failed().stderr


def test_a_rank_with_another_secret_is_refused_and_the_job_goes_on():
    port = str(free_port())
    first, stranger = by_hand(SUM, MASTER_PORT=port, RINGREDUCE_SECRET=["ours", "theirs"])
    assert "has another secret than the job" in finish(stranger, 120).failed().stderr
    env = environment(RANK="1", RINGREDUCE_SECRET="ours", **invitation(2, port))
    assert run(python(SUM), env).succeeded().stdout == finish(first).succeeded().stdout == "2\n"


def test_a_closed_connection_names_the_rank_although_its_child_lives_on():
    """The ranks pass for two hosts, and no launcher watches them."""
    source = """
        rr.init()
        assert rr.local_size() == 1
        rr.barrier()
        if rr.rank() == 0:
            rr.allreduce(np.ones(1 << 20))
        elif child := os.fork():
            print(child, flush=True)
            os.kill(os.getpid(), 9)
        os.close(1), os.close(2), time.sleep(600)
    """
    ranks = by_hand(source, GROUP_RANK=["0", "1"])
    child = int(ranks[1].stdout.readline())
    try:
        stderr = results_of(ranks)[0].failed().stderr
    finally:
        os.kill(child, signal.SIGKILL)
    assert re.search(
        r"RankLostError: .*rank 1 on \S+ has died or has closed its connection", stderr
    )


def test_a_rank_that_dies_inside_init_is_named_by_all():
    source = """
        import ringreduce.job.connector as connector
        if os.environ["RANK"] == "2":
            connector.take_survey = lambda *_: os._exit(1)
        rr.init()
    """
    for result in results_of(by_hand(source, 3))[:2]:
        assert re.search("RankLostError: .*cannot reach rank 2 on", result.failed().stderr)


def test_a_program_that_uses_mpi4py_is_told_that_the_job_has_no_mpi():
    stderr = run_program("from mpi4py import MPI\nrr.init()", 2, "no mpi").succeeded().stderr
    assert stderr.count("COMM_WORLD does not hold its ranks") == 1
