"""Runs the suite in tests/gpu/ranks and whole GPU programs."""

import json
import re

import pytest

from gpu_jobs import (
    ON_DEVICE,
    REAL,
    gpu_environment,
    ranks_running,
    real_gpus,
    run_gpu_program,
    with_the_double,
)
from jobs import LINKS, PYTEST, run, run_program, thorough

# A real GPU compiles CuPy's kernels as it goes, and takes turns among ranks that share it.
SUITES = (
    [(2, "nccl", {}), (max(3, real_gpus()), "nccl", {}), (2, "shared gpu", {})]
    if REAL
    else [
        thorough(1, "nccl", {}),
        thorough(2, "nccl", {"cupy": 13, "DOUBLE_GPUS": "1"}),
        (3, "nccl", {}),
        thorough(4, "nccl", LINKS["network"]),
        thorough(3, "shared gpu", {}),
    ]
)


@pytest.mark.parametrize(("ranks", "route", "options"), SUITES, ids=str)
def test_conformance(ranks, route, options):
    env = gpu_environment(GPU_ROUTE=route, **options)
    result = run(ranks_running(ranks, *PYTEST, "tests/gpu/ranks"), env).succeeded()
    result.passed_on(ranks)


@pytest.mark.parametrize(
    ("route", "notice"),
    [
        ("nccl", None),
        ("shared gpu", "A GPU is shared among ranks 0, 1 on"),
        ("no nccl", "NCCL is not installed for rank 1 on"),
    ],
)
def test_the_route_and_its_notice(route, notice):
    source = """
        for _ in range(3):
            assert host(rr.allreduce(full(9, RANK), op=rr.Sum)).tolist() == [1] * 9
    """
    stderr = (
        run_gpu_program(source, GPU_ROUTE=route, RINGREDUCE_LOG_LEVEL="info").succeeded().stderr
    )
    assert stderr.count(f"process set 0: {'host memory' if notice else 'NCCL'}") == 2
    assert stderr.count("which is slower") == stderr.count(str(notice)) == bool(notice)
    assert "Warning" not in stderr


def test_ranks_come_and_go():
    source = """
        for _ in range(2):
            if RANK == 0:  # rank 1 serves this without ever having used its GPU
                handle = rr.allreduce_async(full(3, 5), op=rr.Max)
            rr.join()
            assert RANK == 1 or host(rr.synchronize(handle)).tolist() == [5] * 3
            rr.shutdown()
            assert RANK == 1 or rr.poll(handle)
            rr.init()
        unfinished = rr.allreduce(full(3, 1), op=rr.Sum)
        if RANK == 1:
            sys.exit()
        time.sleep(1)
        assert host(unfinished).tolist() == [2] * 3
        assert on_device.REAL or not on_device.double.nccl.communicators
        with pytest.raises(rr.RankLostError, match="on the GPU: rank 1 on .* has exited"):
            rr.allreduce(unfinished)
    """
    assert run_gpu_program(source).succeeded().stderr == ""


@with_the_double
@pytest.mark.parametrize("chosen", [False, True])
def test_a_rank_opens_only_its_own_gpu(chosen):
    source = f"""
        import threading
        assert host(rr.allreduce(full(1, 1), op=rr.Sum)) == 3
        # A new thread starts on device 0.
        thread = threading.Thread(target=rr.allreduce_, args=[tensor := Foreign(np.ones(1) * RANK)])
        thread.start()
        thread.join()
        assert tensor.read() == 1
        assert on_device.double.streams.contexts == {{7 - RANK if {chosen} else RANK}}
    """
    choice = "cupy.cuda.runtime.setDevice(7 - on_device.MPI.COMM_WORLD.rank)" if chosen else ""
    run_gpu_program(source, 3, before_init=choice).succeeded()


@with_the_double
def test_a_cpu_job_does_not_load_cupy():
    source = """
        import threading
        rr.init()
        rr.DistributedOptimizer(rr.optim.SGD([np.ones(2)], lr=1)).step([[1, 2]])
        rr.join()
        loaded = [name for name in sys.modules if name.startswith(("cupy", "ringreduce.gpu."))]
        assert loaded == ["ringreduce.gpu.gateway"]
        assert threading.active_count() == 1
    """
    run_program(source, PYTHONPATH=gpu_environment()["PYTHONPATH"]).succeeded()


@with_the_double
def test_a_cpu_job_that_imports_cupy_can_keep_off_the_gpus():
    source = "rr.allreduce(1); assert not on_device.double.streams.contexts"
    run_gpu_program(source, RINGREDUCE_CHOOSE_GPU="off").succeeded()


@pytest.mark.thorough
def test_the_digits_example_learns():
    command = ranks_running(2, ON_DEVICE, "examples/cupy_digits.py")
    result = run(command, gpu_environment(DOUBLE_PATIENCE="1")).succeeded()
    step, accuracy = re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)[-1]
    assert int(step) == 440
    assert float(accuracy) >= 95
    assert result.stderr == ""


@pytest.mark.parametrize(
    "arguments",
    [["allreduce", "--max-bytes", "16", "--op", "average"], ["grouped", "--tensors", "5"]],
)
def test_the_benchmarks_run(arguments):
    bench = ["-m", "ringreduce", "bench", *arguments, "--device", "cuda", "--json"]
    stdout = run(ranks_running(2, ON_DEVICE, *bench), gpu_environment()).succeeded().stdout
    report = json.loads(stdout[stdout.index("{") :])
    assert report["link"] == "NCCL"
    for row in report["rows"]:
        assert row["wrong"] == 0
        assert min(row["nccl_us"], row["host_us"]) > 0
        assert (row["torch_us"] is not None) == REAL


@pytest.mark.skipif(not REAL, reason="DDP cannot run on the double")
def test_the_training_benchmark_runs():
    bench = ["-m", "ringreduce", "bench", "train", "--model", "deep", "--device", "cuda", "--json"]
    stdout = run(ranks_running(2, ON_DEVICE, *bench), gpu_environment()).succeeded().stdout
    report = json.loads(stdout[stdout.index("{") :])
    assert (report["link"], report["rows"][0]["wrong"]) == ("NCCL", 0)
