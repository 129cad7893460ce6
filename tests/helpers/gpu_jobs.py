"""Starts jobs whose ranks have a GPU: the double, or under `make test-gpu` a real one."""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
import textwrap

import pytest

from jobs import PRELUDE, ROOT, environment, run

REAL = os.environ.get("REAL_GPU") == "1"
DOUBLE = ROOT / "tests/gpu/double"
ON_DEVICE = ROOT / "tests/gpu/on_device.py"

with_the_double = pytest.mark.skipif(REAL, reason="needs a fault that only the double can make")


def real_gpus():
    """It is asked in another process, so that this one holds no GPU."""
    source = "import cupy; print(cupy.cuda.runtime.getDeviceCount())"
    return int(subprocess.check_output([sys.executable, "-c", source]))


def cupy_folder(version):
    folder = ROOT / f"build/cupy{version}"
    assert folder.exists(), "run the tests with `make test`, which installs CuPy"
    return folder


@functools.cache
def _built_double():
    folder = tempfile.TemporaryDirectory()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-fno-strict-aliasing", "-fPIC"]
    for source, library in (("libnccl.cpp", "libnccl.so.2"), ("kernels.cpp", "kernels.so")):
        output = ["-shared", f"-Wl,-soname,{library}", "-o", f"{folder.name}/{library}"]
        subprocess.run([*compiler, f"-I{ROOT}", DOUBLE / source, *output], check=True)
    atexit.register(folder.cleanup)
    return folder.name


def gpu_environment(cupy=14, package=ROOT, **variables):
    """`cupy` is the version to put the double into."""
    folders = [package, ROOT / "tests/gpu", ROOT / "tests/helpers"]
    if REAL:  # on whichever MPI the user has chosen
        variables |= {name: value for name, value in os.environ.items() if "MPI4PY_" in name}
    else:
        folders.append(cupy_folder(cupy))
        variables["DOUBLE_BUILD"] = _built_double()
    path = os.pathsep.join(map(str, [*folders, *filter(None, [os.environ.get("PYTHONPATH")])]))
    return environment(**{"RINGREDUCE_TIMEOUT": "120", "PYTHONPATH": path} | variables)


def ranks_running(ranks, *arguments):
    """Without the installed script, which `make test-gpu` does not have."""
    ringrun = "from ringreduce.launch.ringrun import main; main()"
    return [sys.executable, "-c", ringrun, "--no-tags", "-np", ranks, sys.executable, *arguments]


def run_gpu_program(source, ranks=2, before_init="", **variables):
    """The program starts after init(), with the names of gpu_support."""
    # The slow imports come first, so that they do not count against a short deadline.
    start = f"import cupy, hypothesis, on_device, pytest\n{PRELUDE}{before_init}\nrr.init()\n"
    start += "from gpu_support import *\nRANK = rr.rank()\n"
    command = ranks_running(ranks, "-c", start + textwrap.dedent(source))
    return run(command, gpu_environment(**variables), timeout=120)
