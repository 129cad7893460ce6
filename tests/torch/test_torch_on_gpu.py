"""The torch suite on CUDA tensors: the double's, or under `make test-gpu` real ones."""

import pytest

from gpu_jobs import REAL, gpu_environment, ranks_running
from jobs import PYTEST, run, thorough

QUICK = "test_torch_streams or test_torch_collectives or test_torch_loops"


@pytest.mark.parametrize("selection", [""] if REAL else [QUICK, thorough(f"not ({QUICK})")])
def test_the_torch_suite(selection):
    env = gpu_environment(TORCH_ON_GPU="1", DOUBLE_PATIENCE="1")
    tests = ["-k", f"({selection or 'test'}) and not any_sequence", "tests/torch/ranks"]
    result = run(ranks_running(2, *PYTEST, *tests), env).succeeded()
    result.passed_on(2)
