"""`ringreduce doctor` on one host. test_hosts.py has it on several."""

import itertools
import re
from dataclasses import replace

import pytest

from ringreduce.doctor import launchers
from ringreduce.doctor.facts import HostFacts, table
from ringreduce.doctor.findings import examine
from ringreduce.doctor.links import pairings

from gpu_jobs import ON_DEVICE, gpu_environment, ranks_running
from jobs import BIN, python, ringrun, run

HEALTHY = HostFacts(
    "a", (), "3.11.7", "1.0", 8, 1 << 30, 1 << 30, "580.1", 2, "MPICH 5.0.2", "14.2.0"
)
HEALTHY = replace(HEALTHY, nccl="2.28.9", gpus=("H100", "H100"), peer_access="1 of 1 pairs")


def test_alone():
    report = run([BIN / "ringreduce", "doctor"]).succeeded().stdout
    assert re.search(r"MPI +Open MPI \d", report)
    assert re.search(r"allreduce within \S+: 16 MiB in [\d.]+ ms, by shared memory", report)
    assert report.endswith("no fault found\n")


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_mpi(ranks):
    report = run([*ringrun(ranks, "no mpi"), "ringreduce", "doctor"]).succeeded().stdout
    assert re.search(r"MPI +-\n", report)
    assert ("by shared memory" in report) == (ranks == 2)
    assert report.endswith("no fault found\n")


OTHER_VERSION = """
    if os.environ["HOROVOD_RANK"] == "1":
        import ringreduce.core.bootstrap.survey
        ringreduce.core.bootstrap.survey.__version__ = "0.0.1"
"""


def test_init_refuses_another_version():
    result = run([*ringrun(2), *python(OTHER_VERSION + "    rr.init()")]).failed()
    assert (
        "Install the same version of ringreduce everywhere. Found 0.0.1 for rank 1" in result.stderr
    )


def test_with_gpus():
    command = ranks_running(2, ON_DEVICE, "-m", "ringreduce", "doctor")
    report = run(command, gpu_environment(DOUBLE_GPUS="4")).succeeded().stdout
    for row in (
        r"CuPy +14\.2\.0",
        r"NCCL +2\.\d+\.\d+",
        "GPUs +4 x Double",
        "access +2 of 6 pairs",
    ):
        assert re.search(row, report)
    assert re.search(r"GPU allreduce: 16 MiB in [\d.]+ ms, by NCCL", report)


@pytest.mark.parametrize(
    ("change", "row", "fault"),
    [
        ({"ringreduce": "1.1"}, "ringreduce", "ringreduce differs: 1.0 on a, c; 1.1 on b"),
        ({"mpi": "Open MPI 5"}, "MPI", "MPI differs"),
        ({"python": "3.12.1"}, "Python", "Python differs: 3.11 on a, c; 3.12 on b"),
        ({"python": "3.11.9"}, "Python", None),
        ({"nccl": "2.30.7"}, "NCCL", "NCCL differs"),
        ({"nccl": "-"}, "NCCL", "NCCL is missing on b"),
        ({"gpus": ()}, "GPUs", "CuPy finds no GPU on b"),
        ({"cupy_error": "no libcuda"}, "CuPy", "CuPy does not work on b (no libcuda)"),
        (
            {"framework": "JAX", "conflict": ("CuPy is unfit", "Run")},
            "framework",
            "CuPy is unfit on b",
        ),
        ({"cores": 1}, "cores", None),
    ],
)
def test_a_host_that_differs(change, row, fault):
    hosts = [HEALTHY, replace(HEALTHY, host="b", **change), replace(HEALTHY, host="c")]
    assert re.findall(r"^\* (\w+)  ", table(hosts), re.MULTILINE) == [row]
    faults = [finding.problem for finding in examine(hosts) if finding.is_fault]
    assert [problem[: len(fault)] for problem in faults] == [fault] * bool(fault)


@pytest.mark.parametrize("count", range(1, 10))
def test_every_pair_of_hosts_meets_once(count):
    rounds = list(pairings(count))
    assert all(each[each[own]] == own for each in rounds for own in each)
    met = sorted(pair for each in rounds for pair in each.items())
    assert met == list(itertools.permutations(range(count), 2))


@pytest.mark.parametrize(
    ("variables", "network", "cores"),
    [
        ({"_RINGREDUCE_REPORT": ""}, "--network-interface", "-np"),
        ({"TORCHELASTIC_RUN_ID": "1"}, "RINGREDUCE_INTERFACE", "--nproc-per-node"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "your MPI's own option", "--bind-to none"),
        ({"PMI_RANK": "0", "SLURM_STEP_NUM_TASKS": "2"}, "your MPI's own option", "--cpu-bind"),
    ],
)
def test_the_advice_suits_the_launcher(variables, network, cores, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    advice = launchers._advice()
    assert (network in advice.network, cores in advice.cores) == (True, True)
    assert advice.is_open_to_strangers == ("TORCHELASTIC_RUN_ID" in variables)
