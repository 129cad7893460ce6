"""Runs the suites of TensorFlow, Keras and JAX on every rank of real jobs, and whole programs."""

import json
import re

import pytest

from gpu_jobs import gpu_environment
from jobs import PYTEST, environment, ringrun, run, run_program, thorough

QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
# These take long to trace. The callbacks are the same on every back end, and run quickly on torch.
SLOW = "test_keras_callbacks or test_tensorflow_probability or joined_batch"


def run_suite(ranks, selection, env):
    names = sorted({"front_ends", "keras", env["KERAS_BACKEND"]} - {"torch"})
    folders = [f"tests/{name}/ranks" for name in names]
    command = [*ringrun(ranks), "python", *PYTEST, "-k", selection, *folders]
    result = run(command, env | QUIET).succeeded()
    result.passed_on(ranks)


@pytest.mark.parametrize(
    ("backend", "ranks", "selection"),
    [
        ("tensorflow", 2, f"not ({SLOW})"),
        thorough("tensorflow", 2, SLOW),
        ("jax", 2, f"not ({SLOW})"),
        thorough("jax", 2, SLOW),
        thorough("torch", 2, "not test_keras_callbacks"),
        ("torch", 2, "test_keras_callbacks"),
        thorough("tensorflow", 4, "posterior or one_batch_in_all or heavy_rank"),
        thorough(
            "jax", 4, "(JaxCompiled and one_batch_in_all) or heavy_rank or test_keras_callbacks"
        ),
    ],
)
def test_the_suite(backend, ranks, selection):
    env = environment(RINGREDUCE_TIMEOUT="120", KERAS_BACKEND=backend)
    run_suite(ranks, selection, env)


@pytest.mark.thorough
def test_keras_2():
    env = environment(KERAS_BACKEND="tensorflow", TF_USE_LEGACY_KERAS="1", **QUIET)
    suites = ["tests/front_ends/ranks/test_shared_cases.py", "tests/keras_2/ranks"]
    run([*ringrun(2), "python", *PYTEST, *suites], env).succeeded().passed_on(2)


@pytest.mark.parametrize(
    ("backend", "selection"),
    [
        thorough("tensorflow", "test_on_gpu or loss_scale"),
        thorough("jax", "test_on_gpu"),
        thorough("tensorflow", "(eager or KerasFunction) and not V1 and not joined_batch"),
        thorough("jax", "(JaxCompiled and not joined_batch) or keeps_its_structure"),
    ],
)
def test_the_suite_on_the_gpu_double(backend, selection):
    run_suite(2, selection, gpu_environment(KERAS_BACKEND=backend, DOUBLE_PATIENCE="1"))


@pytest.mark.parametrize(
    ("example", "backend", "steps"),
    [
        thorough("jax", "jax", 440),
        thorough("tensorflow", "tensorflow", 220),
        thorough("keras", "jax", 220),
    ],
)
def test_the_examples_learn(example, backend, steps):
    env = environment(KERAS_BACKEND=backend, **QUIET)
    result = run([*ringrun(2), "python", f"examples/{example}_digits.py"], env).succeeded()
    step, accuracy = re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)[-1]
    assert int(step) == steps
    assert float(accuracy) >= 95
    assert "ringreduce" not in result.stderr


@pytest.mark.thorough
def test_the_keras_benchmark_runs():
    source = """
        from ringreduce import cli
        from ringreduce.bench import training
        training._ROUNDS, training.PERCEPTRONS["deep"] = 1, (2, 8)
        cli.main(["bench", "train", "--framework", "keras", "--model", "deep", "--json"])
    """
    stdout = run_program(source, **QUIET).succeeded().stdout
    (row,) = json.loads(stdout[stdout.index("{") :])["rows"]
    assert (row["model"], row["batch"], row["wrong"]) == ("deep", 32, 0)
    assert min(row["samples_s"], row["peer_samples_s"]) > 0


def test_a_compiled_call_that_is_still_running_ends_before_its_rank_does():
    source = """
        import jax, ringreduce.jax as rj
        rj.init()
        slowly = lambda x: jax.lax.fori_loop(0, 20 * rj.rank(), lambda _, y: y @ y, x)
        result = jax.jit(lambda x: rj.allreduce(slowly(x)))(jax.numpy.eye(1000))
        rj.rank() or print(result[0, 0])
    """
    assert run_program(source).succeeded().stdout == "1.0\n"
