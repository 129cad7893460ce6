"""Runs the suite in tests/ranks on every rank of real jobs."""

import re

import pytest

from jobs import LINKS, environment, ringrun, run

RING = ["tests/ranks/test_reductions.py", "tests/ranks/test_spreading.py"]
ALL_BUT_HUGE = ["tests/ranks", "--ignore", "tests/ranks/test_huge.py"]


def run_suite(ranks, link, mpi, selection):
    command = ["python", "-m", "pytest", "-xq", "--color=no", "-p", "no:cacheprovider", *selection]
    env = environment(mpi, EXPECTED_LINK=link, RINGREDUCE_TIMEOUT="120", **LINKS[link])
    result = run([*ringrun(ranks), *command], env).succeeded()
    assert len(re.findall(r"\d+ passed", result.stdout)) == ranks, result.stdout


def test_one_rank():
    run_suite(1, "shared memory", "openmpi", ALL_BUT_HUGE)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_open_mpi(ranks, link):
    run_suite(ranks, link, "openmpi", ALL_BUT_HUGE)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("ranks", [5, 8])
def test_larger_rings(ranks, link):
    run_suite(ranks, link, "openmpi", RING)


@pytest.mark.parametrize(("ranks", "link"), [(2, "MPI"), (3, "shared memory")])
def test_mpich(ranks, link):
    run_suite(ranks, link, "mpich", [*RING, "tests/ranks/test_disagreement.py"])


@pytest.mark.parametrize("link", LINKS)
def test_more_than_2_gib(link):
    run_suite(2, link, "openmpi", ["tests/ranks/test_huge.py"])
