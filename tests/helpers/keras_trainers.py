"""The trainers of front_ends.py for Keras, and a model for `fit`."""

import contextlib
from operator import attrgetter

import keras
import numpy as np

import ringreduce.keras as hvd
from ringreduce.keras.wrapper import build

ONES = np.ones((8, 1), np.float32)
QUIETLY = {"verbose": 0, "shuffle": False}


def one_weight(optimizer, **options):
    """Its gradient is the mean of the batch's labels."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **options)
    model = keras.Sequential([keras.Input([1]), dense])
    model.compile(optimizer, lambda y, output: y * output)
    return model


def weight_of(model):
    return model.get_weights()[0].item()


def squared_error_gradient(w, x, y):
    return 2 * x.T @ (x @ w - y) / len(x)


class Keras:
    first_check = 1

    def __init__(self, w=0.0, lr=1.0, momentum=None, distributed=True, **options):
        self._layer = keras.layers.Layer()
        self._w = self._layer.add_weight(shape=np.shape(w), initializer="zeros")
        self._w.assign(np.float32(w))
        self._sgd = keras.optimizers.SGD(lr, momentum or 0.0)
        if distributed:
            self._sgd = hvd.DistributedOptimizer(self._sgd, **options)

    w = property(lambda self: self._w.numpy())
    global_step = property(lambda self: self._sgd.global_step)
    skipped_steps = property(lambda self: self._sgd.skipped_steps)
    lr = property(lambda self: self._sgd.learning_rate.numpy())

    def _apply(self, gradient, **samples):
        self._sgd.apply_gradients([(gradient, self._w)], **samples)

    def apply(self, gradient, **samples):
        counts = {name: keras.ops.convert_to_tensor(count) for name, count in samples.items()}
        self._apply(keras.ops.convert_to_tensor(np.float32(gradient)), **counts)

    def fit(self, x, y, **samples):
        self.apply(squared_error_gradient(self.w, x, y), **samples)

    def flush(self):
        self._sgd.flush()

    def join(self):
        self._sgd.join(self._layer)

    def restore_step(self, step):
        self._sgd.build([self._w])
        self._sgd.iterations.assign(step)

    def set_lr(self, lr):
        self._sgd.learning_rate = lr

    def shift(self, by):
        self._w.assign(self.w + by)

    @contextlib.contextmanager
    def state(self):
        yield self._sgd._wrapper.state(self._layer.weights)

    def broadcast(self):
        hvd.broadcast_variables(self._layer.weights, 0)
        hvd.broadcast_optimizer_state(self._sgd, 0, self._layer)


class KerasFunction(Keras):
    def __init__(self, *args, **options):
        import tensorflow as tf

        super().__init__(*args, **options)
        self._apply = tf.function(self._apply, autograph=False)


class Keras2(Keras):
    optimizers = "optimizers"

    def __init__(self, w=0.0, lr=1.0, momentum=None, distributed=True, **options):
        import tensorflow as tf
        import tf_keras

        self._layer = tf_keras.layers.Layer()
        self._w = self._layer.add_weight("w", shape=np.shape(w), initializer="zeros")
        self._w.assign(np.float32(w))
        self._sgd = attrgetter(self.optimizers)(tf_keras).SGD(lr, momentum or 0.0)
        if distributed:
            self._sgd = hvd.DistributedOptimizer(self._sgd, **options)
        self._apply = tf.function(self._apply, autograph=False)

    def restore_step(self, step):
        build(self._sgd, [self._w])
        self._sgd.iterations.assign(step)


class Keras2Legacy(Keras2):
    optimizers = "optimizers.legacy"


class KerasStateless(Keras):
    def __init__(self, *args, **options):
        import jax

        super().__init__(*args, **options)
        self._compiled = jax.jit(self._sgd.stateless_apply)

    def _apply(self, gradient, **samples):
        if not self._sgd.built:
            self._sgd.build([self._w])
        state = [variable.value for variable in self._sgd.variables]
        (w,), state = self._compiled(state, [gradient], [self._w.value], **samples)
        for variable, value in zip([self._w, *self._sgd.variables], [w, *state], strict=True):
            variable.assign(np.asarray(value))
