"""The torch suite on CUDA tensors: the double's, or under `make test-gpu` real ones."""

from gpu_jobs import gpu_environment, ranks_running
from jobs import PYTEST, run


def test_the_torch_suite():
    env = gpu_environment(TORCH_ON_GPU="1", DOUBLE_PATIENCE="1")
    tests = ["-k", "not any_sequence", "tests/torch/ranks"]
    result = run(ranks_running(2, *PYTEST, *tests), env).succeeded()
    result.passed_on(2)
