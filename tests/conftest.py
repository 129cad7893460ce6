"""One of two workers first runs all tests that mostly wait. They share those that compute."""

import os

import pytest

COMPUTING = (
    "jobs",
    "native",
    "install",
    "manual",
    "gpu_jobs",
    "gpu_double",
    "torch",
    "front_ends",
    "torch_on_gpu",
)


def computes(item):
    return item.path.stem.removeprefix("test_") in COMPUTING


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The longest first, so that both workers end together.
        items.sort(key=lambda item: item.path.stem not in ("test_native", "test_front_ends"))
        for item in items:
            if not computes(item):
                item.add_marker(pytest.mark.xdist_group("waiting"))


def pytest_runtest_setup(item):
    # The waiting ones have short deadlines, so they must get a core when they want one.
    if "PYTEST_XDIST_WORKER" in os.environ and computes(item):
        os.setpriority(os.PRIO_PROCESS, 0, 10)
