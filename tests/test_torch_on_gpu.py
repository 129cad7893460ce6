"""The torch suite on CUDA tensors: the double's, or under `make test-gpu` real ones."""

import re

from gpu_jobs import gpu_environment, ranks_running
from jobs import PYTEST, run


def test_the_torch_suite():
    env = gpu_environment(TORCH_ON_GPU="1", DOUBLE_PATIENCE="1")
    tests = ["-k", "not any_sequence", "tests/pytorch/ranks"]
    result = run(ranks_running(2, *PYTEST, *tests), env).succeeded()
    assert len(re.findall(r"\d+ passed", result.stdout)) == 2, result.stdout
