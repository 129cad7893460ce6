"""Train a small network on scikit-learn's handwritten digits, with TensorFlow's gradient tape.

ringrun -np 2 python examples/tensorflow_digits.py
"""

import numpy as np
import tensorflow as tf
from digits import initial_params, load_data

import ringreduce.tensorflow as hvd

hvd.init()
images, test_images, labels, test_labels = load_data()
params = tf.nest.map_structure(tf.Variable, initial_params(np.random.default_rng(hvd.rank())))
variables = list(params.values())
hvd.broadcast_variables(variables, root_rank=0)
optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1, momentum=0.9))


def logits(x):
    return tf.nn.relu(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


@tf.function(reduce_retracing=True)
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits(x)))
    optimizer.apply(tape.gradient(loss, variables), variables, samples=tf.size(y))


for epoch in range(10):
    own = hvd.shard(len(labels), shuffle=True, epoch=epoch)
    for x, y in tf.data.Dataset.from_tensor_slices((images[own], labels[own])).batch(32):
        step(x, y)
    optimizer.join(variables)  # the shares may differ by a batch

    correct = np.sum(np.argmax(logits(hvd.shard(test_images)), 1) == hvd.shard(test_labels))
    accuracy = int(hvd.allreduce(correct, op=hvd.Sum)) / len(test_labels)
    if hvd.rank() == 0:
        print(f"global step {optimizer.global_step:3}  test accuracy {accuracy:.1%}")
