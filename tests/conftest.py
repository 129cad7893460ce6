"""Shares the tests among three workers, and reports what the suites inside jobs have skipped.

Two workers first run the tests that mostly wait. All share those that compute.
"""

import os
from collections import Counter

import pytest

from jobs import inner_skips

COMPUTING = (
    "jobs",
    "native",
    "install",
    "manual",
    "gpu_jobs",
    "gpu_double",
    "gpu_faults",
    "torch",
    "backend",
    "trainers",
    "front_ends",
    "torch_on_gpu",
    "engines",
)


def computes(item):
    return item.path.stem.removeprefix("test_") in COMPUTING


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The longest first, so that the workers end together.
        items.sort(key=lambda item: item.path.stem not in ("test_native", "test_front_ends"))
        for item in items:
            if not computes(item):
                group = "launching" if item.path.parent.name == "launch" else "waiting"
                item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    # The waiting ones have short deadlines, so they must get a core when they want one.
    if "PYTEST_XDIST_WORKER" in os.environ and computes(item):
        os.setpriority(os.PRIO_PROCESS, 0, 10)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    inner_skips.clear()
    try:
        return (yield)
    finally:
        item.user_properties += [("inner skip", each) for each in inner_skips]


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        skips = Counter()
        for name, value in report.user_properties:
            if name == "inner skip":
                skips[value[0]] += value[1]
        if skips:
            terminalreporter.line(f"Skipped inside {report.nodeid}:")
        for what, count in skips.items():
            terminalreporter.line(f"  {count:.0f} in {what}")
