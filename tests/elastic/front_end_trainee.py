"""Trains with one framework in a job that loses rank 0 in a step and then gets a new worker.

Every rank has the same data, so the weights must be those of a job that has lost nothing.
"""

import os
import signal
import sys
import time

import numpy as np

import ringreduce as rr

WORKER = int(os.environ.get("_RINGREDUCE_WORKER", "-1").split()[0])
X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = X.sum(1, keepdims=True)
START = np.full((3, 1), WORKER > 0, "float32")
STEPS = 12


def before_step(step):
    """With `--min-np 2`, the survivor waits for the newcomer."""
    if WORKER == 0 and step == 5:
        time.sleep(0.2)  # The other rank is then within the step.
        os.kill(os.getpid(), signal.SIGKILL)


def with_torch():
    import torch

    import ringreduce.torch as hvd

    class Box:
        steps = 0

    class BoxHandler(hvd.elastic.StateHandler):
        def save(self):
            self.steps = self.value.steps

        def restore(self):
            self.value.steps = self.steps

        def sync(self):
            self.value.steps = hvd.broadcast_object(self.value.steps)

    hvd.elastic.set_handler_registry([*hvd.elastic.get_handler_registry(), (Box, BoxHandler)])
    model, scaler = (
        torch.nn.Linear(3, 1, bias=False),
        torch.amp.GradScaler("cpu", growth_interval=2),
    )
    model.weight.data = torch.tensor(START.T)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1))
    state = hvd.elastic.TorchState(model, optimizer, scaler=scaler, box=Box())

    @hvd.elastic.run
    def train(state):
        while state.box.steps < STEPS:
            scaler.scale((model(torch.tensor(X)) - torch.tensor(Y)).square().mean()).backward()
            scaler.unscale_(optimizer)
            state.box.steps += 1
            before_step(optimizer.global_step)
            scaler.step(optimizer)
            scaler.update()
            state.commit()
            optimizer.zero_grad()

    train(state)
    return optimizer.global_step, model.weight.detach().numpy()


def with_tensorflow():
    import tensorflow as tf

    import ringreduce.tensorflow as hvd

    w, steps = tf.Variable(START), tf.Variable(0)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(X @ w - Y))
        total = hvd.allreduce(tape.gradient(loss, w), op=hvd.Sum)
        w.assign_sub(0.1 * total / tf.cast(hvd.size_op(), tf.float32))
        steps.assign_add(1)

    @hvd.elastic.run
    def train(state):
        while steps < STEPS:
            before_step(int(steps))
            step()
            state.commit()

    train(hvd.elastic.TensorFlowState([w, steps]))
    return int(steps), w.numpy()


def with_session():
    import tensorflow.compat.v1 as tf

    import ringreduce.tensorflow as hvd

    tf.disable_eager_execution()
    w, steps = tf.Variable(START), tf.train.get_or_create_global_step()
    optimizer = hvd.DistributedOptimizer(tf.train.AdamOptimizer(0.1))
    update = optimizer.minimize(tf.reduce_mean(tf.square(X @ w - Y)), steps)

    @hvd.elastic.run
    def train(state):
        while (step := session.run(steps)) < STEPS:
            before_step(step)
            session.run(update)
            state.commit()

    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.graph.finalize()
        train(hvd.elastic.TensorFlowState())
        return session.run([steps, w])


def with_keras():
    import keras

    import ringreduce.keras as hvd

    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([START])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: before_step(4 * state.epoch + state.batch)
        ),
    ]

    @hvd.elastic.run
    def train(state):
        data = np.tile(X, (4, 1)), np.tile(Y, (4, 1))
        model.fit(*data, 8, 3 - state.epoch, callbacks=callbacks, shuffle=False, verbose=0)

    train(state)
    return model.optimizer.global_step, model.get_weights()[0]


def with_jax():
    import jax
    import optax

    import ringreduce.jax as rj

    optimizer, params = rj.DistributedOptimizer(optax.adam(0.1)), {"w": jax.numpy.asarray(START)}
    state = rj.elastic.JaxState(params=params, own=optimizer.init(params), key=jax.random.key(0))

    @jax.jit
    def step(params, own, key):
        key, noise = jax.random.split(key)
        inputs = X + 0.1 * jax.random.normal(noise, X.shape)
        grads = jax.grad(lambda p: ((inputs @ p["w"] - Y) ** 2).mean())(params)
        updates, own = optimizer.update(grads, own, params)
        return optax.apply_updates(params, updates), own, key

    @rj.elastic.run
    def train(state):
        while state.own.global_step < STEPS:
            before_step(int(state.own.global_step))
            state.params, state.own, state.key = step(state.params, state.own, state.key)
            state.commit()

    train(state)
    return int(state.own.global_step), np.asarray(state.params["w"])


rr.init()
steps, weights = globals()[f"with_{sys.argv[1]}"]()
print("END", steps, *weights.ravel())
