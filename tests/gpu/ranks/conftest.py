"""Every rank of a job runs this folder's tests, on a real GPU or on the double.
tests/gpu/test_gpu_jobs.py starts the jobs."""

import pytest

import ringreduce as rr

import on_device

rr.init()


@pytest.fixture(autouse=True)
def _no_fault_on_the_device():
    yield
    rr.barrier()
    assert on_device.REAL or not on_device.double.streams.faults
