"""Train a small network on scikit-learn's handwritten digits, in JAX.

ringrun -np 2 python examples/jax_digits.py
"""

import jax
import numpy as np
import optax
from digits import initial_params, load_data

import ringreduce.jax as rr

BATCH = 64  # over all ranks, so that the result does not depend on their number

rr.init()
images, test_images, labels, test_labels = load_data()
params = rr.broadcast_parameters(initial_params(np.random.default_rng(rr.rank())), root_rank=0)
optimizer = rr.DistributedOptimizer(optax.sgd(0.1, momentum=0.9))
state = optimizer.init(params)


def logits(params, x):
    return jax.nn.relu(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def loss(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()


@jax.jit
def step(params, state, x, y):
    grads = jax.grad(loss)(params, x, y)
    updates, state = optimizer.update(grads, state, params, samples=len(x))
    return optax.apply_updates(params, updates), state


for epoch in range(20):
    order = np.random.default_rng(epoch).permutation(len(labels))
    for start in range(0, len(order), BATCH):
        own = rr.shard(order[start : start + BATCH])
        params, state = step(params, state, images[own], labels[own])

    correct = (logits(params, rr.shard(test_images)).argmax(1) == rr.shard(test_labels)).sum()
    accuracy = rr.allreduce(correct, op=rr.Sum) / len(test_labels)
    if rr.rank() == 0:
        print(
            f"epoch {epoch + 1:2}  global step {state.global_step:3}  test accuracy {accuracy:.1%}"
        )
