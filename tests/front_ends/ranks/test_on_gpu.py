"""TensorFlow's and JAX's tensors on the GPU double, which fails a test that frees memory early."""

import gc

import numpy as np
import pytest

from front_end_setup import BACKEND, ON_GPU
from support import SIZE, notices

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs the GPU double")
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="is for TensorFlow")
only_jax = pytest.mark.skipif(BACKEND != "jax", reason="is for JAX")

if BACKEND == "tensorflow":
    import tensorflow as tf

    import ringreduce.tensorflow as hvd
    from ringreduce.tensorflow import bridge
elif BACKEND == "jax":
    import jax

    import ringreduce.jax as hvd
    from ringreduce.jax import bridge

if ON_GPU:
    from double import memory, nccl, streams


def test_results_stay_right_while_cupy_reuses_its_memory():
    del nccl.callers[:]
    results = [hvd.allreduce(bridge.tensor_of(np.full(4, k, np.float32))) for k in range(5)]
    assert [float(result[0]) for result in results] == list(range(5))
    assert len(nccl.callers) == 5
    del results
    gc.collect()
    assert streams.faults == []


@only_tensorflow
def test_no_memory_comes_from_cupys_pool():
    def calls(x):
        return [*hvd.grouped_allreduce([x, x[0]]), hvd.allgather(x), hvd.reducescatter(x)]

    before = memory.cupys_pool.requests
    for run in (calls, tf.function(calls)):
        assert all((result.numpy() == 1).all() for result in run(tf.ones((SIZE, 3))))
    assert memory.cupys_pool.requests == before


@only_tensorflow
def test_a_tensorflow_for_another_makers_gpu_goes_through_the_host(monkeypatch):
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: False)
    del nccl.callers[:]
    with notices() as messages:
        for _ in range(2):
            assert hvd.allreduce(tf.ones(2), op=hvd.Sum).numpy().tolist() == [SIZE] * 2
    assert not nccl.callers
    assert sum("not built for CUDA" in each for each in messages) == 1


@only_tensorflow
def test_a_session_says_once_that_it_goes_through_the_host():
    with notices() as messages, tf.Graph().as_default(), tf.compat.v1.Session() as session:
        sums = [hvd.allreduce(tf.constant(1.0), op=hvd.Sum) for _ in range(2)]
        assert session.run(sums) == [SIZE] * 2
    assert sum("through host memory" in each for each in messages) == 1


@only_jax
def test_jax_on_another_makers_gpu_goes_through_the_host(monkeypatch):
    """There, JAX says "gpu" as on CUDA, and DLPack says kDLROCM."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(type(jax.numpy.zeros(1)), "__dlpack_device__", lambda _: (10, 0))
    monkeypatch.delattr(bridge, "buffer_callback")
    del nccl.callers[:]
    for run in (lambda x: hvd.allreduce(x, op=hvd.Sum), jax.jit(lambda x: hvd.allreduce(x) * SIZE)):
        assert run(jax.numpy.ones(2)).tolist() == [SIZE] * 2
    assert not nccl.callers
