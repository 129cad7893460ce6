"""The trainers of front_ends.py for tf.compat.v1.train optimizers."""

import contextlib

import numpy as np
import tensorflow as tf

import ringreduce.tensorflow as hvd

from keras_trainers import squared_error_gradient

v1 = tf.compat.v1


class V1Eager:
    first_check = 1

    def __init__(self, w=0.0, lr=1.0, momentum=None, distributed=True, **options):
        self._w = tf.Variable(np.float32(w), name="w")
        self._lr = tf.Variable(lr, trainable=False)
        self._step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._sgd = v1.train.GradientDescentOptimizer(self._lr)
        if momentum:
            self._sgd = v1.train.MomentumOptimizer(self._lr, momentum)
        if distributed:
            self._sgd = hvd.DistributedOptimizer(self._sgd, **options)

    w = property(lambda self: self._read(self._w))
    global_step = property(lambda self: self._read(self._step))
    skipped_steps = property(lambda self: self._sgd.skipped_steps)
    lr = property(lambda self: self._read(self._lr))

    def _read(self, variable):
        return variable.numpy()

    def _apply(self, gradient, **samples):
        return self._sgd.apply_gradients([(gradient, self._w)], self._step, **samples)

    def apply(self, gradient, **samples):
        counts = {name: tf.constant(count) for name, count in samples.items()}
        self._apply(tf.constant(np.float32(gradient)), **counts)

    def fit(self, x, y, **samples):
        self.apply(squared_error_gradient(self.w, x, y), **samples)

    def flush(self):
        self._sgd.flush()

    def join(self):
        self._sgd.join(self._w, self._step)

    def _write(self, variable, value):
        variable.assign(value)

    def restore_step(self, step):
        self._write(self._step, step)

    def set_lr(self, lr):
        self._write(self._lr, lr)

    def shift(self, by):
        self._write(self._w, self.w + by)

    @contextlib.contextmanager
    def state(self):
        yield self._sgd._eager.state([self._w, self._step])

    def broadcast(self):
        hvd.broadcast_variables([self._w, self._lr, self._step, *self._sgd.variables()], 0)


class V1Function(V1Eager):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self._apply = tf.function(self._apply, autograph=False)

    def _apply(self, gradient, **samples):
        super()._apply(gradient, **samples)


class V1Session(V1Eager):
    """As in a real program, the graph is finalized before the first step."""

    def __init__(self, *args, **options):
        weighted = options.get("distributed", True) and options.get("op") != hvd.Sum
        with tf.Graph().as_default() as graph:
            super().__init__(*args, **options)
            self._gradient = v1.placeholder(tf.float32, self._w.shape)
            self._samples = v1.placeholder(tf.int32, [])
            self._updates = [self._apply(self._gradient)]
            self._updates += (
                [self._apply(self._gradient, samples=self._samples)] if weighted else []
            )
            self._broadcast = hvd.broadcast_global_variables(0)
            self._session = v1.Session()
            self._session.run(v1.global_variables_initializer())
        graph.finalize()

    def _read(self, variable):
        return self._session.run(variable)

    def apply(self, gradient, samples=None):
        feeds = {self._gradient: gradient, self._samples: samples or 0}
        self._session.run(self._updates[samples is not None], feeds)

    def flush(self):
        self._sgd.flush(session=self._session)

    def join(self):
        self._sgd.join(session=self._session)

    def _write(self, variable, value):
        self._session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    @contextlib.contextmanager
    def state(self):
        with self._sgd._sites[0].bound_to(self._session, None):
            yield self._sgd._sites[0].state([])

    def broadcast(self):
        self._session.run(self._broadcast)


TRAINERS = [V1Eager, V1Function, V1Session]
