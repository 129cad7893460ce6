"""A rank dies while the others' streams wait for its data. They get a new communicator."""

import pytest

from gpu_jobs import gpu_environment, ranks_running, with_the_double
from jobs import run

SOURCE = """
import os, signal, cupy, on_device, numpy as np
import ringreduce as rr
rr.init()
full = lambda length, value: cupy.asarray(np.full(length, value, np.float32))
params, is_doomed = {"w": full(3, 0)}, rr.rank() == 0
optimizer = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1, momentum=0.5))

@rr.elastic.run
def train(state):
    while optimizer.global_step < 6:
        if is_doomed and optimizer.global_step == 3:
            on_device.keep_busy(0.5)
            on_device.double.streams.enqueue(lambda: os.kill(os.getpid(), signal.SIGKILL))
        params["w"] -= rr.allreduce(full(3, 1))
        optimizer.step({"w": full(3, 1)})
        state.commit()

train(rr.elastic.ObjectState(optimizer=optimizer))
print(rr.size(), params["w"].get()[0])
"""


@with_the_double
@pytest.mark.thorough
def test_the_survivors_go_back_to_the_last_commit():
    command = ranks_running(3, "-c", SOURCE)
    command[3:3] = ["--min-np", 2]
    result = run(command, gpu_environment(), timeout=120).succeeded()
    expected = -6 - sum(2 - 0.5**step for step in range(6))
    assert result.stdout == f"2 {expected}\n" * 2
    assert "going on with 2 ranks from global step 3" in result.stderr
