"""The benchmarks run and add up. Their speeds are not asserted."""

import json

import pytest

from jobs import BIN, ringrun, run, run_program, thorough

TRANSFERS = ["broadcast", "allgather", "reducescatter", "alltoall"]
BENCH = [BIN / "ringreduce", "bench"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "words",
    [
        *(f"backend --max-bytes 16 --call {call}" for call in ("all_gather", "reduce_scatter")),
        *(f"train --model deep --framework {name}" for name in ("ddp", "fsdp2")),
        "train --model deep --sharded",
        "adasum --max-bytes 1K",
    ],
)
def test_those_with_a_peer_of_their_own(words):
    command = [BIN / "ringreduce", "bench", *words.split(), "--json"]
    rows = json.loads(run(command).succeeded().stdout)["rows"]
    assert {row["wrong"] for row in rows} == {0}


def test_json_of_several_jobs():
    options = ["--min-bytes", "1K", "--max-bytes", "64KiB", "--factor", 8, "--jobs", 2, "-np", 3]
    report = json.loads(run([*BENCH, "allreduce", *options, "--json"]).succeeded().stdout)
    assert (report["ranks"], report["jobs"]) == (3, 2)
    assert report["mpi"].startswith("Open MPI")
    assert [row["bytes"] for row in report["rows"]] == [1024, 8192, 65536]
    assert report["speedup_from_16_kib"]["lowest"] == report["rows"][-1]["speedup"]
    for row in report["rows"]:
        assert row["wrong"] == 0
        assert row["busbw_gb_s"] == pytest.approx(row["algbw_gb_s"] * 4 / 3)


@pytest.mark.parametrize(
    ("options", "row"),
    [
        (["allreduce", "--max-bytes", "4", "--dtype", "bfloat16", "--op", "average"], "4 B"),
        thorough(["allreduce", "--min-bytes", "16K", "--max-bytes", "16K", "--gloo"], "16 KiB"),
        *[
            ([name, "--min-bytes", "1M", "--max-bytes", "1M"], "1 MiB")
            for name in [*TRANSFERS, "empty"]
        ],
        (["async", "--tensors", "3"], "3 4 KiB"),
        (["grouped", "--tensors", "3"], "3 4 KiB"),
        (["memory", "--bytes", "1M"], "1 MiB"),
    ],
)
def test_a_table_under_a_launcher(options, row):
    setup, _, only_row, *_ = run([*ringrun(2), *BENCH, *options]).succeeded().stdout.splitlines()
    assert "ranks: 2" in setup
    assert " ".join(only_row.split()).startswith(row)


def test_a_wrong_result_fails_the_benchmark():
    source = """
        from ringreduce.cli import main
        rr.allreduce_ = lambda array, op: array
        sys.exit(main(["bench", "allreduce", "--min-bytes", "52", "--max-bytes", "52", "--json"]))
    """
    assert '"wrong": 24' in run_program(source).failed().stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-bytes", "lots"], "must be a size"),
        (["--min-bytes", "2K", "--max-bytes", "1K"], "at most --max-bytes"),
        (["--dtype", "int32", "--op", "average"], "cannot be averaged"),
    ],
)
def test_mistakes(options, message):
    assert message in run([*BENCH, "allreduce", *options]).failed().stderr
