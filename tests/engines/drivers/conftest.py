import runpy
import socket

import pytest

import ringreduce as rr

from jobs import ROOT

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], (
    "start this through tests/engines/test_engines.py, which gives it a network of its own"
)


@pytest.fixture(scope="session")
def digits():
    """The example as a function, and the bits that it gives on two ranks under ringrun."""
    path = str(ROOT / "examples/digits.py")

    def train():
        import numpy as np

        example = runpy.run_path(path)
        rr.init()
        params = example["initial_params"](np.random.default_rng(rr.rank()))
        rr.broadcast_parameters(params, root_rank=0)
        optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=0.1, momentum=0.9))
        example["train"](params, optimizer, *example["load_data"]())
        return optimizer.global_step, b"".join(each.tobytes() for each in params.values())

    return train, rr.run(train, np=2)
