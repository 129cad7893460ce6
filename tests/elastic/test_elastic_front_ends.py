"""Each front end loses a worker within a step, and ends with the weights of one process."""

import sys
from pathlib import Path

import numpy as np
import pytest

from jobs import BIN, environment, run, thorough

TRAINEE = Path(__file__).with_name("front_end_trainee.py")
REPLACED = ["-np", 2, "--min-np", 2, "--blacklist-cooldown-range", 0, 0]
SHRUNK = ["-np", 2, "--min-np", 1]


def results(command, env):
    lines = run(command, env).succeeded().stdout.splitlines()
    return [list(map(float, line.split()[1:])) for line in lines if line.startswith("END")]


@pytest.mark.parametrize(
    ("name", "backend", "flags"),
    [
        thorough("torch", "", REPLACED),
        thorough("tensorflow", "", SHRUNK),
        thorough("session", "", REPLACED),
        thorough("keras", "tensorflow", REPLACED),
        thorough("keras", "torch", REPLACED),
        thorough("keras", "jax", REPLACED),
        ("jax", "", SHRUNK),
        thorough("jax", "", REPLACED),
    ],
)
def test_the_result_is_that_of_a_job_without_losses(name, backend, flags):
    env = environment(KERAS_BACKEND=backend or "tensorflow", RINGREDUCE_REPLICA_CHECK="raise")
    program = [sys.executable, TRAINEE, name]
    (expected,) = results(program, env)
    found = results([BIN / "ringrun", "--no-tags", *flags, *program], env)
    assert expected[0] == 12
    np.testing.assert_allclose(found, [expected] * flags[3], rtol=1e-5)
