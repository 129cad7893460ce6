"""Each example for torch.distributed ends where it does with one process and the joined batch."""

import functools
import re
import sys
import tempfile
from pathlib import Path

import pytest
from test_backend import LAUNCHERS

from jobs import ROOT, environment, python, run

pytestmark = pytest.mark.thorough
FOLDER = ROOT / "examples/distributed"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "RINGREDUCE_DATA_CHECK": "on"}
NO_MPI = {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"}
# This reports every file of a checkpoint that a rank opens for writing.
WATCHING = """
import runpy
def report(event, details):
    if event == "open" and "checkpoint-" in str(details[0]) and "w" in str(details[1]):
        os.write(1, f"rank {os.environ['RANK']} wrote {os.path.basename(details[0])}\\n".encode())
sys.addaudithook(report)
runpy.run_path(sys.argv.pop(1))
"""


def loss_in(result):
    assert "ringreduce:" not in result.succeeded().stderr
    (loss,) = re.findall(r"final loss (\S+)", result.stdout)
    return float(loss)


@functools.cache
def loss_alone(name):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, FOLDER / f"with_{name}.py", folder]
        return loss_in(run(command, environment(**OFFLINE), folder))


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "accelerate", "lightning", "trainer"])
def test_an_example(name, launcher, tmp_path):
    env = environment(**OFFLINE, **NO_MPI if launcher == "no mpi" else {})
    command = [*LAUNCHERS[launcher](2), sys.executable, FOLDER / f"with_{name}.py", tmp_path]
    assert loss_in(run(command, env, tmp_path)) == pytest.approx(loss_alone(name), abs=3e-5)


def test_one_rank_writes_trainers_checkpoint_and_all_resume(tmp_path):
    def train(steps):
        program = [*python(WATCHING), FOLDER / "with_trainer.py", tmp_path, steps]
        return run([*LAUNCHERS["ringrun"](2), *program], environment(**OFFLINE)).succeeded()

    assert set(re.findall(r"rank (\d) wrote \w+.json", train(20).stdout)) == {"0"}
    first = Path(tmp_path / "checkpoint-20/model.safetensors").stat().st_mtime_ns
    assert loss_in(train(40)) == pytest.approx(loss_alone("trainer"), abs=3e-5)
    assert Path(tmp_path / "checkpoint-20/model.safetensors").stat().st_mtime_ns == first
