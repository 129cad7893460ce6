"""The double agrees with the real CuPy, and notices a missing wait. Also what needs no device."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_jobs import cupy_folder, gpu_environment, ranks_running
from jobs import PYTEST, ROOT, environment, python, run

CUPYS = pytest.mark.parametrize("cupy", [13, 14])


@CUPYS
def test_against_the_real_wheel(cupy):
    (nvrtc,) = cupy_folder(cupy).glob("nvidia/*/lib")
    env = gpu_environment(cupy, LD_LIBRARY_PATH=str(nvrtc))
    command = [sys.executable, *PYTEST, "tests/gpu/real_cupy.py"]
    run(command, env).succeeded()


def test_only_two_modules_import_cupy():
    files = (ROOT / "ringreduce").rglob("*.py")
    importing = [f.name for f in files if re.search(r"^ *(import|from) cupy", f.read_text(), re.M)]
    assert sorted(importing) == ["cuda.py", "over_nccl.py"]


def test_without_cupy_a_gpu_tensor_gets_the_install_line():
    source = """
        sys.modules["cupy"] = None
        class OnGpu:
            def __dlpack_device__(self):
                return 2, 0
        rr.init()
        rr.allreduce(OnGpu())
    """
    assert re.search(
        r'ImportError: .*pip install "\.\[cuda13\]"', run(python(source)).failed().stderr
    )


def test_without_a_gpu_the_benchmark_and_make_test_gpu_fail():
    env = environment(PYTHONPATH=str(cupy_folder(14)), CUDA_VISIBLE_DEVICES="")
    bench = [sys.executable, "-m", "ringreduce", "bench", "allreduce", "--device", "cuda"]
    assert "CuPy finds none" in run(bench, env).failed().stderr
    assert (
        "needs a GPU" in run(["make", "test-gpu", f"PYTHON={sys.executable}"], env).failed().stderr
    )


# A file, the line of it to take away, and the test in tests/gpu/ranks that must then fail.
WAITS = [
    ("gpu/nccl_thread.py", "self._stream.wait_event(event)", "input_is_waited_for"),
    ("gpu/nccl_thread.py", "launch.held += works", "dropped_handle"),
    ("gpu/flight.py", "stream.wait_event(launch.done)", "input_is_waited_for"),
    ("gpu/enqueue.py", "work.ready = cuda.record(work.stream)", "gathered_rows"),
    ("gpu/enqueue.py", "held += memory, table", "input_is_waited_for"),
    (
        "gpu/call.py",
        "work.stream.wait_event(delivered)  # before it reuses the copies' memory",
        "copy_is_written_back",
    ),
    ("gpu/call.py", "stream.wait_event(delivered)", "each_synchronize"),
    ("gpu/call.py", "work.originals = self._staged", "being_copied"),
    ("gpu/call.py", "delivered.synchronize()", "frameworks_tensor_in_place"),
    ("gpu/call.py", "work.ready = cuda.record(work.stream)  # after the copies", "interrupted"),
    ("gpu/call.py", "work.ready.synchronize()", "interrupted"),
    ("gpu/through_host.py", "self._stream.synchronize()", "input_is_waited_for"),
    (
        "gpu/through_host.py",
        "self._stream.synchronize()  # before `host` is freed",
        "input_is_waited_for",
    ),
    ("core/collectives/transfers.py", "group.gpu.wait_for_matched(group)", "finished_after"),
    ("core/tensors/devices.py", "cuda.current_stream().synchronize()", "training_another"),
]


def run_ordering_tests(package, ranks, selection, route="nccl"):
    env = gpu_environment(package=package, GPU_ROUTE=route, DOUBLE_PATIENCE="60")
    tests = [*PYTEST, "-k", selection, ROOT / "tests/gpu/ranks/test_gpu_ordering.py"]
    return run(ranks_running(ranks, *tests), env, cwd=package)


@pytest.mark.thorough
@pytest.mark.parametrize("route", ["nccl", "shared gpu"])
def test_with_every_wait_in_place_those_tests_pass(route):
    run_ordering_tests(ROOT, 2, " or ".join(test for *_, test in WAITS), route).succeeded()


@pytest.mark.thorough
def test_every_missing_wait_is_noticed(tmp_path):
    gpu_environment()  # builds the double, once
    with ThreadPoolExecutor(2) as pool:
        folders = (tmp_path / str(index) for index in range(len(WAITS)))
        list(pool.map(assert_noticed, *zip(*WAITS, strict=True), folders))


def assert_noticed(file, line, test, tmp_path):
    shutil.copytree(ROOT / "ringreduce", tmp_path / "ringreduce")
    path = tmp_path / "ringreduce" / file
    source, removed = re.subn(rf"(?m)^( +){re.escape(line)}$", r"\1pass", path.read_text())
    assert removed == 1, line
    path.write_text(source)

    staged = "through_host" in file
    ranks = 2 if staged or test in ("interrupted", "being_copied") else 1
    result = run_ordering_tests(tmp_path, ranks, test, "shared gpu" if staged else "nccl")
    assert re.search(f"(FAILED|ERROR) .*{test}", result.stdout), (line, result)
