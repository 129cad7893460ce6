"""The supervisor follows ranks that are started one by one, with no mpiexec."""

import os
import sys

from ringreduce.core.settings import Settings
from ringreduce.launch import plan
from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.rank.protocol import Briefing
from ringreduce.launch.request.hosts import Host
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.spawn.local import LocalSpawner
from ringreduce.launch.supervise.supervisor import Supervisor

from jobs import environment, eventually, is_running


def supervise(ranks, source):
    command = list(map(os.fsencode, [sys.executable, "-c", f"import os, time\n{source}"]))
    briefing = Briefing(command, os.getcwdb(), {}, {}, {}, (None, None))
    spawner = LocalSpawner(ranks, environment() | briefing.as_variables())
    cluster = Cluster([Host("localhost", ranks)])
    return Supervisor(plan.LaunchPlan(spawner, cluster, Settings(), 120), LaunchOptions()).run()


def test_each_rank_knows_its_place_and_is_heard(capfd):
    outcome = supervise(3, "print(*(os.environ['HOROVOD_' + n] for n in ('RANK', 'SIZE')))")
    assert outcome.status == 0
    assert sorted(capfd.readouterr().out.splitlines()) == ["[0] 0 3", "[1] 1 3", "[2] 2 3"]


def test_the_end_of_one_rank_is_reported_and_ends_the_others(tmp_path):
    source = f"""
path = {str(tmp_path / "pid")!r}
if os.environ["HOROVOD_RANK"] == "0":
    os.symlink(str(os.getpid()), path)
    time.sleep(600)
while not os.path.islink(path):
    time.sleep(0.01)
raise SystemExit(7)
"""
    outcome = supervise(2, source)
    assert (outcome.status, outcome.failed_rank) == (7, 1)
    assert eventually(lambda: not is_running(os.readlink(tmp_path / "pid")))
