"""What ringrun does only when it starts the ranks itself, and what it keeps secret either way."""

import re

import psutil
import pytest

from jobs import KINDS, environment, eventually, finish, is_running, python, ringrun, run, start

DIRECT = ringrun(2, "no mpi")


def test_each_rank_knows_its_place():
    script = "echo $HOROVOD_RANK $HOROVOD_SIZE $HOROVOD_LOCAL_RANK $HOROVOD_LOCAL_SIZE"
    printed = run([*DIRECT, "sh", "-c", script]).succeeded().stdout
    assert sorted(printed.splitlines()) == ["0 2 0 2", "1 2 1 2"]


def test_a_ranks_script_may_run_one_program_after_another():
    source = "rr.init(); print(rr.allreduce(1, op=rr.Sum))"
    printed = run([*DIRECT, "sh", "-c", '"$@" && "$@"', "sh", *python(source)]).succeeded().stdout
    assert printed == "2\n" * 4


def test_a_killed_keeper_fails_its_rank_and_leaves_nothing():
    script = (
        "[ $HOROVOD_RANK = 0 ] || { sleep 600 & echo $!; sleep 0.5; kill -9 $PPID; }; sleep 600"
    )
    result = run([*DIRECT, "sh", "-c", script], timeout=120).failed()
    assert re.search("rank 1 on .* was killed by SIGKILL", result.stderr)
    assert eventually(lambda: not is_running(int(result.stdout)))


@pytest.mark.parametrize("mpi", KINDS)
def test_the_secret_is_on_no_command_line_and_we_listen_on_loopback_only(mpi):
    source = "rr.init(); rr.barrier(); rr.rank() or print('ready'); time.sleep(600)"
    job = start([*ringrun(2, mpi), *python(source)], environment(mpi))
    assert job.stdout.readline() == "ready\n"
    family = [top := psutil.Process(job.pid), *top.children(recursive=True)]
    (secret,) = {each.environ().get("RINGREDUCE_SECRET") for each in family} - {None}
    commands = [" ".join(each.cmdline()) for each in family]
    ours = family if mpi == "no mpi" else [top]
    listening = [
        c.laddr.ip for each in ours for c in each.net_connections() if c.status == "LISTEN"
    ]
    job.terminate()
    finish(job)
    assert len(secret) == 64
    assert not any(secret in command for command in commands)
    assert listening == ["127.0.0.1"] * (3 if mpi == "no mpi" else 1)
