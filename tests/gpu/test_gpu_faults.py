"""Puts faults into a copy of the source, one at a time. The double must expose each of them."""

import re
import shutil
from typing import NamedTuple

import pytest

from gpu_jobs import gpu_environment, ranks_running
from jobs import PYTEST, ROOT, run

pytestmark = pytest.mark.thorough

SUITES = {
    "nccl": ("tests/gpu/ranks", {}),
    "host": ("tests/gpu/ranks", {"GPU_ROUTE": "shared gpu"}),
    "torch": ("tests/torch/ranks/test_torch_streams.py", {"TORCH_ON_GPU": "1"}),
    **{
        name: ("tests/front_ends/ranks/test_on_gpu.py", {"KERAS_BACKEND": name})
        for name in ("tensorflow", "jax")
    },
}


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    test: str
    suite: str = "nccl"


def without(file, statement, *where):
    return Fault(file, f" {statement}", " pass", *where)


FAULTS = {
    "the input is not waited for": without(
        "gpu/dispatcher.py", "stream.wait_event(event)", "stream_that_synchronizes"
    ),
    "the result is not waited for": without(
        "gpu/flight.py", "stream.wait_event(launch.done)", "stream_that_synchronizes"
    ),
    "a launch overtakes the one before": without(
        "gpu/dispatcher.py",
        "steps.append(partial(stream.wait_event, before.done))",
        "keep_their_order",
    ),
    "a dropped handle's tensors are freed": Fault(
        "gpu/dispatcher.py", "set(works)", "set()", "dropped_handle"
    ),
    "another stream's input is freed": Fault(
        "gpu/work.py", "else form.size", "else 0", "may_be_dropped"
    ),
    "gathered rows stay in the side stream's memory": Fault(
        "gpu/call.py", "[array.copy() for array in gathered]", "gathered", "pool_churn"
    ),
    "the side stream reuses rows that are being copied": without(
        "gpu/call.py", "side_stream.wait_event(copied)", "pool_churn"
    ),
    "a stream goes on before its copy is written back": without(
        "gpu/call.py", "work.stream.wait_event(copied)", "copy_is_written_back"
    ),
    "a second synchronize does not wait": without(
        "gpu/call.py", "stream.wait_event(self._delivered[1])", "each_synchronize"
    ),
    "a tensor is freed while it is being copied": without(
        "gpu/call.py", "work.originals = tensors, self._staged", "being_copied"
    ),
    "a foreign tensor is returned early": without(
        "gpu/call.py", "copied.synchronize()", "frameworks_tensor_in_place"
    ),
    "an interrupted call does not wait for its copy": without(
        "gpu/call.py", "work.ready = cuda.record(work.stream)", "an_interrupted"
    ),
    "an interrupted call's foreign tensor is returned early": without(
        "gpu/call.py", "work.ready.synchronize()", "an_interrupted"
    ),
    "a barrier ignores the GPU": without(
        "core/collectives/transfers.py", "group.gpu.wait_for_matched(group)", "finished_after"
    ),
    "foreign parameters are returned early": without(
        "core/tensors/devices.py", "cuda.current_stream().synchronize()", "training_another"
    ),
    "a copy to the host is not waited for": without(
        "gpu/routes/through_host.py", "stream.synchronize()", "input_is_waited_for", "host"
    ),
    "our thread voids a capture": without(
        "gpu/nccl_thread.py", "cuda.tolerate_captures()", "capture_beside"
    ),
    "scratch memory ignores the caller's allocator": Fault(
        "gpu/dispatcher.py", "works[0].allocator", "cuda.current_allocator()", "callers_allocator"
    ),
    "an early bucket waits for one stream only": without(
        "torch/gradients/passes.py", "on_cuda.follow(param, _pass.streams)", "early_bucket", "torch"
    ),
    "torch's results come from CuPy's pool": Fault(
        "torch/bridge.py",
        "on_cuda.on_current_stream(on_cuda.device_of(tensor))",
        "on_cuda.cuda.external_stream(on_cuda.internals.current_stream(0))",
        "cupys_pool",
        "torch",
    ),
    "TensorFlow's results come from CuPy's pool": Fault(
        "tensorflow/bridge.py", ", cuda.allocating_with(_allocate)", "", "cupys_pool", "tensorflow"
    ),
    "TensorFlow's tensors are known by DLPack alone": without(
        "core/tensors/devices.py",
        "return tensorflow_capsules.is_on_cuda(tensor)",
        "results_stay_right",
        "tensorflow",
    ),
    "JAX's result lies in CuPy's pool": Fault(
        "jax/bridge.py", "jnp.copy(", "(", "results_stay_right", "jax"
    ),
    "JAX takes every GPU for CUDA's": Fault(
        "jax/bridge.py", "if not _can_read_buffers()", "if False", "another_makers", "jax"
    ),
}


def run_suite(package, suite, selection):
    path, variables = SUITES[suite]
    env = gpu_environment(package=package, DOUBLE_PATIENCE="60", **variables)
    return run(ranks_running(2, *PYTEST, "-s", "-k", selection, ROOT / path), env, cwd=package)


@pytest.mark.parametrize("suite", SUITES)
def test_with_no_fault_those_tests_pass(suite):
    tests = {fault.test for fault in FAULTS.values() if fault.suite == suite}
    run_suite(ROOT, suite, " or ".join(sorted(tests))).succeeded().passed_on(2)


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_noticed(fault, tmp_path):
    shutil.copytree(ROOT / "ringreduce", tmp_path / "ringreduce")
    path = tmp_path / "ringreduce" / fault.file
    source = path.read_text()
    assert source.count(fault.right) == 1
    path.write_text(source.replace(fault.right, fault.wrong))
    result = run_suite(tmp_path, fault.suite, fault.test)
    # A call that the double refuses in mid-flight ends the job before pytest can report.
    has_ended = "a stream may be waiting for an unfinished result" in result.stderr
    assert has_ended or re.search(f"(FAILED|ERROR) .*{fault.test}", result.stdout), result
