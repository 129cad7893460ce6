"""The trainers of front_ends.py for JAX and Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ringreduce.jax as rj


class Jax:
    first_check = 0
    compiled = staticmethod(lambda function: function)

    def __init__(self, w=0.0, lr=1.0, momentum=None, distributed=True, **options):
        sgd = optax.inject_hyperparams(optax.sgd)(lr, momentum)
        self._tx = rj.DistributedOptimizer(sgd, **options) if distributed else sgd
        self._params = {"w": jnp.asarray(w, jnp.float32)}
        self._state = self._tx.init(self._params)
        self._update = self.compiled(self._tx.update)

    w = property(lambda self: np.asarray(self._params["w"]))
    global_step = property(lambda self: int(self._state.global_step))
    skipped_steps = property(lambda self: int(self._state.skipped_steps))
    lr = property(lambda self: float(self._state.inner_state.hyperparams["learning_rate"]))

    def _take(self, updates, state):
        self._params, self._state = optax.apply_updates(self._params, updates), state
        jax.block_until_ready(state)

    def apply(self, gradient, **samples):
        grads = {"w": jnp.asarray(gradient, jnp.float32)}
        self._take(*self._update(grads, self._state, self._params, **samples))

    def fit(self, x, y, **samples):
        self.apply(jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(self._params["w"]), **samples)

    def flush(self):
        self._take(*self.compiled(self._tx.flush)(self._state, self._params))

    def join(self):
        self._params, self._state = self._tx.join(self._params, self._state)

    def restore_step(self, step):
        self._state = self._state._replace(global_step=jnp.int32(step))

    def set_lr(self, lr):
        self._state.inner_state.hyperparams["learning_rate"] = jnp.float32(lr)

    def shift(self, by):
        self._params = {"w": self._params["w"] + by}

    def broadcast(self):
        self._params = rj.broadcast_parameters(self._params, 0)
        self._state = rj.broadcast_optimizer_state(self._state, 0)


class JaxCompiled(Jax):
    compiled = staticmethod(jax.jit)


TRAINERS = [Jax, JaxCompiled]
