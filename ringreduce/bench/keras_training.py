"""Training steps of Keras on TensorFlow, beside MultiWorkerMirroredStrategy."""

import json
import os
import socket
from collections.abc import Iterator
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"

import keras
import numpy as np
import tensorflow as tf

import ringreduce.keras as hvd
from ringreduce.bench.measurements import Row
from ringreduce.bench.training import LEARNING_RATE, MOMENTUM, PERCEPTRONS, Step, compare
from ringreduce.core.groups.world import world

PEER = "MultiWorkerMirroredStrategy"
_BATCH_SIZE = 32


def train(names: list[str], batch_size: int | None) -> Iterator[Row]:
    if threads := os.environ.get("OMP_NUM_THREADS"):  # TensorFlow ignores this variable.
        tf.config.threading.set_intra_op_parallelism_threads(int(threads))
    strategy = _start_strategy()
    for name in names:
        yield _row(name, batch_size or _BATCH_SIZE, strategy)


def _start_strategy() -> Any:
    host = "127.0.0.1" if hvd.local_size() == hvd.size() else world().roster.hostnames[hvd.rank()]
    with socket.socket() as free:
        free.bind((host, 0))
        workers = hvd.allgather_object(f"{host}:{free.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def _model(layers: int, width: int) -> tuple[Any, Any]:
    keras.utils.set_random_seed(0)
    # Without that initializer, gradients fade to subnormal numbers, which are slow.
    dense = [
        keras.layers.Dense(width, "relu", kernel_initializer="he_normal") for _ in range(layers)
    ]
    model = keras.Sequential([keras.Input([width]), *dense])
    optimizer = keras.optimizers.SGD(LEARNING_RATE, MOMENTUM)
    optimizer.build(model.trainable_variables)
    return model, optimizer


def _stepper(model: Any, optimizer: Any, batch: Any, strategy: Any = None) -> Step:
    """Every variant uses this step, since Keras 3's `fit` does not run under the strategy."""

    def step(inputs: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True) - 1))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    compiled = tf.function((lambda x: strategy.run(step, [x])) if strategy else step)
    return lambda: compiled(batch)


def _row(name: str, batch_size: int, strategy: Any) -> Row:
    layers, width = PERCEPTRONS[name]
    batch = tf.constant(
        np.random.default_rng(hvd.rank()).normal(size=(batch_size, width)), "float32"
    )
    alone = _stepper(*_model(layers, width), batch)
    model, optimizer = _model(layers, width)
    ours = _stepper(model, hvd.DistributedOptimizer(optimizer), batch)
    with strategy.scope():
        mirrored = _model(layers, width)
    row = compare(name, batch_size, alone, ours, _stepper(*mirrored, batch, strategy))
    wrong = sum(int(np.sum(hvd.broadcast(w, 0) != w)) for w in model.get_weights())
    return {**row, "wrong": sum(hvd.allgather_object(wrong))}
