"""Builds and runs tests/native: the kernels, and whole engines with ranks as threads."""

import os
import platform

import pytest

from jobs import ROOT, run

BUILDS = {"optimized": "", "asan-ubsan": "address,undefined", "tsan": "thread"}


@pytest.mark.parametrize("build", BUILDS)
def test_native(build):
    out = ROOT / "build/native" / build
    make = ["make", f"-j{len(os.sched_getaffinity(0))}", "-C", ROOT / "tests/native"]
    run(
        [*make, f"OUT={out}", f"SANITIZE={BUILDS[build]}"], dict(os.environ), timeout=600
    ).succeeded()
    # Older sanitizers crash at random under the address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    prefix = fixed_addresses if run([*fixed_addresses, "true"]).status == 0 else []
    result = run([*prefix, out / "native_tests"], timeout=600).succeeded()
    assert "kernels_match_the_scalar_ones" in result.stdout
