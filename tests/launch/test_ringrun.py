import json
import os
import re
import sys

import pytest

from ringreduce.launch.rank import cores
from ringreduce.launch.rank.environment import place_of, rank_environment
from ringreduce.launch.rank.protocol import Briefing
from ringreduce.launch.request.hosts import HOSTFILE_VARIABLES
from ringreduce.launch.spawn.mpiexec import find_mpiexec

from jobs import BIN, KINDS, MPIS, environment, python, ringrun, run


def no_mpi(tmp_path):
    """The venv's Python and nothing else, as far as ringrun can see."""
    link = tmp_path / "python"
    link.symlink_to(sys.executable)
    source = f"import sys; sys.executable = {str(link)!r}\n"
    source += "from ringreduce.launch.ringrun import main; main()"
    return [sys.executable, "-c", source], environment(PATH="", MPI4PY_LIBMPI="/nonexistent")


@pytest.mark.parametrize("mpi", KINDS)
def test_ranks_get_the_arguments_the_venv_and_all_cores(mpi, tmp_path):
    arguments = ["a b", "", ":", "$(echo x)", 'it\'s "so"\n', "--mca", "-np", "é", "*"]
    source = """if True:
        import json, os, sys, ringreduce as rr
        rr.init()
        seen = [sys.argv[1:], sys.prefix, sorted(os.sched_getaffinity(0)), rr.size()]
        open(f"{rr.rank()}.json", "w").write(json.dumps(seen))
    """
    command = [*ringrun(2, mpi), "python", "-c", source, *arguments]
    run(command, environment(mpi, PATH="/usr/bin:/bin"), cwd=tmp_path).succeeded()
    expected = [arguments, sys.prefix, sorted(os.sched_getaffinity(0)), 2]
    assert [json.loads(file.read_text()) for file in tmp_path.glob("*.json")] == [expected] * 2


@pytest.mark.parametrize(
    ("ranks", "limit", "chosen", "threads"),
    [
        (2, "max 100000", {}, b"4"),
        (3, "max 100000", {}, b"2"),
        (16, "max 100000", {}, b"1"),
        (2, "400000 100000", {}, b"2"),
        (2, "max 100000", {b"OMP_NUM_THREADS": b"3"}, b"3"),
    ],
)
def test_8_cores_are_shared_out(monkeypatch, tmp_path, ranks, limit, chosen, threads):
    (tmp_path / "cpu.max").write_text(limit)
    with_cgroups(monkeypatch, tmp_path, "0::/")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
    briefing = Briefing([b"true"], b".", chosen, {}, {}, (None, None))
    assert rank_environment(briefing, place_of([]))[b"OMP_NUM_THREADS"] == threads


def with_cgroups(monkeypatch, folder, membership):
    (folder / "membership").write_text(membership)
    monkeypatch.setattr(cores, "_MEMBERSHIP", folder / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "500000 100000", "a/b/cpu.max": "150000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/a", {"cpu/a/quota": "200000", "cpu/a/period": "50000"}, 4),
        ("2:cpu,cpuacct:/docker/hidden", {"cpu/quota": "100000", "cpu/period": "100000"}, 1),
        ("2:cpu,cpuacct:/", {"cpu/quota": "-1", "cpu/period": "100000"}, 8),
    ],
)
def test_every_cgroups_quota_counts(monkeypatch, tmp_path, membership, files, expected):
    for name, text in files.items():
        path = tmp_path / re.sub("(quota|period)", r"cpu.cfs_\1_us", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    with_cgroups(monkeypatch, tmp_path, membership)
    assert cores.usable_cores() == expected


def test_ranks_see_their_thread_count():
    result = run([*ringrun(2), "printenv", "OMP_NUM_THREADS"]).succeeded()
    assert result.stdout.split() == [str(max(1, cores.usable_cores() // 2))] * 2


@pytest.mark.parametrize("folder", ["lib", "lib/x86_64-linux-gnu"])
def test_the_launcher_is_the_chosen_librarys(tmp_path, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mpiexec").symlink_to("/bin/true")
    launcher = find_mpiexec({"MPI4PY_LIBMPI": str(tmp_path / folder), "PATH": str(BIN)})
    assert launcher.path == tmp_path / "bin/mpiexec"


def test_with_no_mpi_installed_the_ranks_start_without_one(tmp_path):
    command, env = no_mpi(tmp_path)
    job = [*command, "-np", 2, *python("rr.init(); print(rr.allreduce(1, op=rr.Sum))")]
    result = run(job, env).succeeded()
    assert (sorted(result.stdout.splitlines()), result.stderr) == (["[0] 2", "[1] 2"], "")


@pytest.mark.parametrize("mpi", MPIS)
@pytest.mark.parametrize("variable", HOSTFILE_VARIABLES[::2])
def test_mpiexec_finds_no_hosts_of_its_own(mpi, variable, tmp_path):
    (tmp_path / "hosts").write_text("absent.invalid\n")
    env = environment(mpi, PBS_JOBID="1", PBS_ENVIRONMENT="PBS_BATCH")
    command = [*ringrun(2), "-H", "localhost:2", "printenv", variable]
    printed = run(command, env | {variable: str(tmp_path / "hosts")}).succeeded().stdout
    assert printed.split() == [str(tmp_path / "hosts")] * 2


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["true"], {}, "-np"),
        (["-np", "0", "true"], {}, "whole number from 1"),
        (["-np", "2"], {}, "give a command"),
        (["-np", "2", "no-such-program"], {}, "no program 'no-such-program'"),
        (["--np", "2", "true"], {}, "--np. Is it -np?"),
        (["-np", "2", "examples/digits.py"], {}, "Put `python` before it"),
        (["-np", "2", "true", *["x" * 1000] * 200], {}, "longer than"),
        (["-np", "2", "true"], {"RINGREDUCE_TIMEOUT": "x"}, "RINGREDUCE_TIMEOUT is 'x'"),
    ],
)
def test_mistakes(arguments, variables, message):
    stderr = run([BIN / "ringrun", *arguments], environment(**variables)).failed().stderr
    assert message in stderr
    assert "Traceback" not in stderr
