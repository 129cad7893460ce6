"""Every rank of a job runs this folder's tests. tests/torch/test_torch.py starts the jobs.

With TORCH_ON_GPU set, new tensors are CUDA tensors: real ones, or the double's.
"""

import os

import pytest
import torch

import ringreduce.torch as hvd
from ringreduce.core.groups.world import world
from ringreduce.training.passes import buckets

if os.environ.get("TORCH_ON_GPU"):
    import on_device

hvd.init()

if os.environ.get("TORCH_ON_GPU") and on_device.REAL:
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False
elif os.environ.get("TORCH_ON_GPU"):
    from double import for_torch

    for_torch.install()
if os.environ.get("TORCH_ON_GPU"):
    hvd.allreduce(torch.ones(1))
    assert world().gpu.route_of(world()) == "NCCL"


@pytest.fixture(params=["at the end", "bucket by bucket"])
def when_sent(request, monkeypatch):
    """Small models stand in for large ones, whose gradients leave while backward() runs."""
    if request.param == "bucket by bucket":
        monkeypatch.setattr(buckets, "_SMALL_BYTES", 0)
        monkeypatch.setattr(buckets, "_BUCKET_BYTES", 1)
        monkeypatch.setattr("ringreduce.training.passes.meeting.Meeting.is_open", lambda self: True)
    return request.param
