"""Runs the suite in tests/core/ranks on every rank of real jobs."""

import pytest

from jobs import LINKS, PYTEST, environment, ringrun, run, run_program, thorough

RING = [
    "tests/core/ranks/test_reductions.py",
    "tests/core/ranks/test_spreading.py",
    "tests/core/ranks/test_empty.py",
    "tests/core/ranks/test_adasum.py",
]
OTHERS = [f"tests/core/ranks/test_{name}.py" for name in ("disagreement", "pairs", "process_sets")]
OTHERS += ["tests/training/ranks/test_join.py"]
ALL_BUT_HUGE = [
    "tests/core/ranks",
    "tests/training/ranks",
    "--ignore",
    "tests/core/ranks/test_huge.py",
]


def on_both_links(*sizes):
    """`make test` takes the links in turn."""
    return [
        (pytest.param if index % 2 == turn else thorough)(ranks, link)
        for index, ranks in enumerate(sizes)
        for turn, link in enumerate(LINKS)
    ]


def run_suite(ranks, link, mpi, selection):
    command = ["python", *PYTEST, *selection]
    name = link.replace("network", "TCP" if mpi == "no mpi" else "MPI")
    env = environment(mpi, EXPECTED_LINK=name, RINGREDUCE_TIMEOUT="120", **LINKS[link])
    result = run([*ringrun(ranks, mpi), *command], env).succeeded()
    result.passed_on(ranks)


def test_one_rank():
    run_suite(1, "shared memory", "openmpi", ALL_BUT_HUGE)


@pytest.mark.parametrize(
    ("ranks", "link"), [*on_both_links(2, 3), *(thorough(4, link) for link in LINKS)]
)
def test_open_mpi(ranks, link):
    run_suite(ranks, link, "openmpi", ALL_BUT_HUGE)


@pytest.mark.parametrize(
    ("ranks", "link"),
    [(5, "network"), thorough(5, "shared memory"), *(thorough(8, link) for link in LINKS)],
)
def test_larger_rings(ranks, link):
    run_suite(ranks, link, "openmpi", RING)


@pytest.mark.parametrize(("ranks", "link"), [thorough(2, "network"), (3, "shared memory")])
def test_mpich(ranks, link):
    run_suite(ranks, link, "mpich", RING + OTHERS)


@pytest.mark.parametrize(
    ("ranks", "link", "selection"),
    [
        (3, "network", RING + OTHERS),
        thorough(2, "shared memory", ALL_BUT_HUGE),
        thorough(4, "network", ALL_BUT_HUGE),
        thorough(9, "network", RING),
    ],
)
def test_without_mpi(ranks, link, selection):
    run_suite(ranks, link, "no mpi", selection)


@pytest.mark.parametrize(("ranks", "link"), on_both_links(3, 2, 5, 4))
@pytest.mark.parametrize("mpi", ["no mpi", thorough("openmpi")])
def test_random_programs(ranks, link, mpi):
    command = [
        *ringrun(ranks, mpi),
        "python",
        "tests/core/stress.py",
        "--operations",
        1500,
        "--seed",
        ranks,
    ]
    result = run(command, environment(RINGREDUCE_TIMEOUT="120", **LINKS[link])).succeeded()
    assert "all results right" in result.stdout


def test_the_same_bits_on_every_run_whatever_the_timing():
    source = """
        import random, zlib
        rr.init()
        rng = np.random.default_rng(rr.rank())
        tensors = [rng.choice([1e8, 1, -1e8], 3 * n**2).astype(np.float32) for n in range(50)]
        handles = []
        for index in random.sample(range(50), 50):
            time.sleep(random.choice([0, 0, 0, 0.004]))
            handles.append(rr.allreduce_async_(tensors[index], op=rr.Sum, name=str(index)))
        list(map(rr.synchronize, handles))
        os.write(1, b"%d\\n" % zlib.crc32(np.concatenate(tensors)))
    """
    checksums = [
        each for _ in range(5) for each in run_program(source, 3).succeeded().stdout.split()
    ]
    assert checksums == checksums[:1] * 15


@pytest.mark.thorough
@pytest.mark.parametrize("link", LINKS)
def test_more_than_2_gib(link):
    run_suite(2, link, "openmpi", ["tests/core/ranks/test_huge.py"])
