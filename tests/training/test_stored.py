"""What a release has pickled loads and carries on. Commit b85c5d4 wrote the files of format 1.

Each file is loaded in a new process, in which loading it is what imports ringreduce.
"""

import pickle
import sys
import textwrap

import ringreduce as rr

from jobs import ROOT, run


def with_stored(name, source):
    start = f"import pickle; stored = pickle.load(open({name!r}, 'rb'))\n"
    start += "import ringreduce as rr; rr.init(); optimizer = stored['optimizer']\n"
    run(
        [sys.executable, "-c", start + textwrap.dedent(source)], cwd=ROOT / "tests/stored"
    ).succeeded()


def test_sgd_in_format_1():
    """It has applied one update and skipped one, and is one pass into the next."""
    source = """
        assert optimizer.step({"w": [1, 2]})
        assert optimizer.join() == 0
        assert optimizer.optimizer.params["w"].tolist() == [-5, -10]
        assert (optimizer.global_step, optimizer.skipped_steps) == (2, 1)
        optimizer.load_state_dict(stored["state"])
        assert optimizer.global_step == 1
    """
    with_stored("format1_numpy.pickle", source)


def test_adam_in_format_1():
    """It has compression and a weighted pass. The release went on to these same values."""
    source = """
        assert stored["others"] == [rr.size, rr.Compression.bf16, rr.Sum]
        assert optimizer.step({"w": [5, 1], "b": [-3]}, samples=4)
        found = {name: each.tolist() for name, each in optimizer.optimizer.params.items()}
        assert found["w"] == [-0.9701826572418213, 0.9787324666976929]
        assert found["b"] == [-0.28821924168243995]
        assert optimizer.global_step == 2
    """
    with_stored("format1_adam.pickle", source)


def test_public_functions_load_under_their_released_module_names():
    names = {
        "empty": "empty",
        "handles": "synchronize",
        "lifecycle": "init",
        "objects": "broadcast_object",
        "reductions": "allreduce",
        "sharding": "shard",
        "transfers": "allgather",
    }
    for module, name in names.items():
        assert pickle.loads(f"cringreduce.core.{module}\n{name}\n.".encode()) is getattr(rr, name)
