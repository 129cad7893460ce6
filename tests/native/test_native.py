"""Builds and runs tests/native: the kernels, and whole engines with ranks as threads."""

import os
import platform

import pytest

from jobs import ROOT, run, thorough

ENGINE = "kernels links network operations ring collectives gpu engine process"
# Real jobs test the optimized engine, and only engines have threads.
BUILDS = {
    "optimized": ("", "kernels", "kernels"),
    "asan-ubsan": ("address,undefined", "kernels choose exchange engine sequencer tcp", ENGINE),
    "tsan": ("thread", "engine sequencer", ENGINE),
}


@pytest.mark.parametrize("build", ["asan-ubsan", thorough("optimized"), thorough("tsan")])
def test_native(build):
    out = ROOT / "build/native" / build
    make = ["make", f"-j{len(os.sched_getaffinity(0))}", "-C", ROOT / "tests/native"]
    sanitizers, tests, parts = BUILDS[build]
    choices = [f"OUT={out}", f"SANITIZE={sanitizers}", f"TESTS={tests}", f"PARTS={parts}"]
    run([*make, *choices], dict(os.environ), timeout=600).succeeded()
    # Older sanitizers crash at random under the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    prefix = fixed_addresses if run([*fixed_addresses, "true"]).status == 0 else []
    result = run([*prefix, out / "native_tests"], timeout=600).succeeded()
    assert all(f"{name}_" in result.stdout for name in tests.split())
