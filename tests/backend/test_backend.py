"""Runs the suite in tests/backend/ranks on every rank, and starts the backend in every way."""

import re
import sys
import textwrap

import pytest

from jobs import (
    LINKS,
    PYTEST,
    environment,
    mpiexec,
    python,
    ringrun,
    run,
    run_program,
    thorough,
    torchrun,
)

LAUNCHERS = {
    "ringrun": ringrun,
    "no mpi": lambda ranks: ringrun(ranks, "no mpi"),
    "mpirun": lambda ranks: mpiexec(ranks, "openmpi"),
    "torchrun": torchrun,
}
PRELUDE = "import torch, torch.distributed as dist, ringreduce.torch\n"


@pytest.mark.parametrize(
    ("launcher", "ranks", "link", "selection"),
    [
        ("ringrun", 3, "shared memory", ""),
        thorough("no mpi", 2, "network", ""),
        thorough("mpirun", 4, "network", ""),
        thorough("torchrun", 4, "shared memory", ""),
    ],
)
def test_the_suite(launcher, ranks, link, selection):
    tests = [sys.executable, *PYTEST, "-k", selection, "tests/backend/ranks"]
    env = environment(RINGREDUCE_TIMEOUT="120", OMP_NUM_THREADS="1", **LINKS[link])
    run([*LAUNCHERS[launcher](ranks), *tests], env).succeeded().passed_on(ranks)


@pytest.mark.parametrize("launcher", ["no mpi", thorough("ringrun"), thorough("torchrun")])
def test_torchs_own_start_and_a_second_one(launcher):
    source = """
        for start in (lambda: dist.init_process_group("ringreduce"), rr.torch.init_process_group):
            start()
            dist.all_reduce(total := torch.ones(1))
            os.write(1, b"%s %d\\n" % (dist.get_backend().encode(), total.item()))
            dist.destroy_process_group()
    """
    # torch's own store listens on every interface, so it gets torchrun's private network.
    alone = torchrun(1)[:6] if launcher != "torchrun" and torchrun(1)[0] == "unshare" else []
    result = run([*alone, *LAUNCHERS[launcher](2), *python(PRELUDE + textwrap.dedent(source))])
    assert result.succeeded().stdout == "ringreduce 2\n" * 4


def test_workers_that_only_share_a_store(tmp_path):
    source = f"""
        def work(rank):
            dist.init_process_group("ringreduce", "file://{tmp_path}/store", None, 2, rank)
            dist.all_reduce(total := torch.ones(1))
            assert (total, rr.rank()) == (2, rank)
            dist.destroy_process_group()
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    run(python(PRELUDE + textwrap.dedent(source))).succeeded()


def test_each_timeout_names_the_late_rank():
    source = """
        from datetime import timedelta
        rr.torch.init_process_group()
        limit, tensor = timedelta(seconds=0.5), torch.ones(1)
        short, second, third = dist.new_group(timeout=limit), dist.new_group(), dist.new_group()
        time.sleep(600 * rr.rank())
        for call in (
            lambda: dist.all_reduce(tensor, group=short),
            lambda: dist.all_reduce(tensor, group=second, async_op=True).wait(limit),
            lambda: dist.barrier(third, timeout=limit),
        ):
            try:
                call()
            except RuntimeError as error:
                print(error)
    """
    lines = run_program(PRELUDE + textwrap.dedent(source), 2, "no mpi").failed().stdout
    late = r"after 0.5 s in .*: rank 1 on \S+ did not make this call.* given to torch.distributed"
    assert len(re.findall(late, lines)) == 3


@pytest.mark.thorough
def test_a_lost_rank_is_named_in_backward():
    source = """
        rr.torch.init_process_group()
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        rr.rank() or ddp(torch.ones(2)).sum().backward()
    """
    stderr = run_program(PRELUDE + textwrap.dedent(source)).failed().stderr
    assert re.search(r"RankLostError: .*rank 1 on \S+ has exited", stderr)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["0 2 0 2 127.0.0.1", "1 2 1 2 127.0.0.1"]),
        ({"RANK": "7", "WORLD_SIZE": "8", "MASTER_ADDR": "a"}, ["0 2 0 2 a", "1 2 1 2 a"]),
        ({"RANK": "7"}, ["7 127.0.0.1"] * 2),
    ],
)
@pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
def test_ringrun_sets_torchs_variables(variables, expected, mpi):
    script = "echo $MASTER_PORT $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR"
    result = run([*ringrun(2, mpi), "sh", "-c", script], environment(**variables)).succeeded()
    ports, rest = zip(*(line.split(" ", 1) for line in result.stdout.splitlines()), strict=True)
    assert sorted(rest) == expected
    assert int(ports[0]) == int(ports[1])


def test_a_single_rank_gets_none_of_them():
    assert run([*ringrun(1, "no mpi"), "printenv", "LOCAL_RANK"]).failed().stdout == ""


@pytest.mark.thorough
def test_a_worker_that_would_train_alone_is_told():
    source = """
        def work(_):
            rr.torch.init_process_group()
        torch.multiprocessing.start_processes(work, start_method="fork")
    """
    assert "is a job of one rank" in run(python(PRELUDE + textwrap.dedent(source))).stderr


WITH_OPTIMIZER = """
rr.init()
optimizer = rr.DistributedOptimizer(rr.optim.SGD([np.zeros(3)], 0.1))
for step in range(5):
    optimizer.step([np.full(3, step * DATA, float)])
"""
WITH_DDP = f"""{PRELUDE}
rr.torch.init_process_group()
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
for _ in range(5):
    ddp(torch.ones(2) * DATA).sum().backward()
"""


@pytest.mark.parametrize("source", [WITH_OPTIMIZER, thorough(WITH_DDP)], ids=["optimizer", "ddp"])
@pytest.mark.parametrize(
    ("data", "check", "notices"), [("1", "", 1), ("1", "off", 0), ("(1 + rr.rank())", "", 0)]
)
def test_ranks_that_read_the_same_data_are_told_once(source, data, check, notices):
    result = run_program(source.replace("DATA", data), 2, "no mpi", RINGREDUCE_DATA_CHECK=check)
    assert result.succeeded().stderr.count("probably read the same data") == notices
