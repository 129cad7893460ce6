"""`make test` runs two lanes side by side: tests that mostly compute, and those that wait."""

import os

import pytest

COMPUTING = (
    "jobs",
    "native",
    "install",
    "gpu_jobs",
    "gpu_double",
    "torch",
    "front_ends",
    "torch_on_gpu",
)


def lane_of(item):
    return "computing" if item.path.stem.removeprefix("test_") in COMPUTING else "waiting"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        for item in items:
            item.add_marker(pytest.mark.xdist_group(lane_of(item)))


def pytest_runtest_setup(item):
    # The waiting ones have short deadlines, so they must get a core when they want one.
    if "PYTEST_XDIST_WORKER" in os.environ and lane_of(item) == "computing":
        os.setpriority(os.PRIO_PROCESS, 0, 10)
