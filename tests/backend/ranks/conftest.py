"""Every rank of a job runs this folder's tests. tests/backend/test_backend.py starts the jobs."""

import os

import pytest
import torch.distributed as dist

import ringreduce.torch as hvd

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
hvd.init_process_group()


@pytest.fixture(scope="session")
def gloo():
    return dist.new_group(backend="gloo")
