"""Runs the suite in tests/front_ends/ranks on every rank of real jobs, and whole programs."""

import re

import pytest

from jobs import PYTEST, environment, ringrun, run, run_program


@pytest.mark.parametrize(("ranks", "selection"), [(2, ""), (4, "JaxCompiled and batch")])
def test_the_suite(ranks, selection):
    command = [*ringrun(ranks), "python", *PYTEST, "-k", selection, "tests/front_ends/ranks"]
    env = environment(PYTHONPATH="tests/ranks", RINGREDUCE_TIMEOUT="120")
    result = run(command, env).succeeded()
    assert len(re.findall(r"\d+ passed", result.stdout)) == ranks, result.stdout


def test_the_jax_example_learns():
    result = run([*ringrun(2), "python", "examples/jax_digits.py"]).succeeded()
    step, accuracy = re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)[-1]
    assert int(step) == 440
    assert float(accuracy) >= 95
    assert result.stderr == ""


def test_a_compiled_call_that_is_still_running_ends_before_its_rank_does():
    source = """
        import jax, ringreduce.jax as rj
        rj.init()
        slowly = lambda x: jax.lax.fori_loop(0, 20 * rj.rank(), lambda _, y: y @ y, x)
        result = jax.jit(lambda x: rj.allreduce(slowly(x)))(jax.numpy.eye(1000))
        rj.rank() or print(result[0, 0])
    """
    assert run_program(source).succeeded().stdout == "1.0\n"
