"""The double agrees with the real CuPy. Also what needs no device."""

import re
import sys

import pytest

from gpu_jobs import cupy_folder, gpu_environment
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
    stderr = run(python(source)).failed().stderr
    assert re.search(r'ImportError: .*pip install "ringreduce\[cuda13\]"', stderr)


def test_without_a_gpu_the_benchmark_and_make_test_gpu_fail():
    env = environment(PYTHONPATH=str(cupy_folder(14)), CUDA_VISIBLE_DEVICES="")
    bench = [sys.executable, "-m", "ringreduce", "bench", "allreduce", "--device", "cuda"]
    assert "CuPy finds none" in run(bench, env).failed().stderr
    bench[4] = "train"
    assert "needs a build of it for CUDA" in run(bench, env).failed().stderr
    make = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    assert "needs a GPU" in run(make, env).failed().stderr
