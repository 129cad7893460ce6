"""A Bayesian linear regression in a tf.compat.v1 graph, from training to evaluation."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

import ringreduce.tensorflow as hvd

from support import RANK, SIZE, assert_same_bits_everywhere, only_on

v1 = tf.compat.v1
TRUE_WEIGHTS, NOISE, ROWS = np.float32([1.5, -2.0, 0.5]), 0.1, 384


@pytest.fixture(scope="module")
def distributions():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import tensorflow_probability as tfp
    return tfp.distributions


def data(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, 3)).astype(np.float32)
    return x, x @ TRUE_WEIGHTS + rng.normal(0, NOISE, ROWS).astype(np.float32)


@only_on(4)
@pytest.mark.parametrize(("batches", "epochs", "steps"), [(6, 75, 150), (1, 150, 150)])
def test_the_posterior_finds_the_true_weights(distributions, batches, epochs, steps):
    with tf.Graph().as_default():
        v1.set_random_seed(RANK)
        batched = v1.data.Dataset.from_tensor_slices(data(0)).batch(ROWS // batches)
        own = batched.shard(SIZE, RANK).repeat(epochs)
        x, y = v1.data.make_one_shot_iterator(own).get_next()

        mean = v1.get_variable("mean", initializer=tf.random.normal([3]))
        spread = v1.get_variable("spread", initializer=tf.fill([3], -3.0))
        posterior = distributions.Normal(mean, tf.nn.softplus(spread))
        likelihood = distributions.Normal(tf.linalg.matvec(x, posterior.sample()), NOISE)
        divergence = tf.reduce_sum(posterior.kl_divergence(distributions.Normal(0.0, 1.0)))
        loss = divergence / ROWS - tf.reduce_mean(likelihood.log_prob(y))

        step = v1.train.get_or_create_global_step()
        rate = v1.train.cosine_decay(0.2, step, steps)
        optimizer = hvd.DistributedOptimizer(v1.train.AdamOptimizer(rate))
        train = optimizer.minimize(loss, global_step=step, samples=tf.size(y))
        test_x, test_y = map(hvd.shard, data(1))
        error = hvd.allreduce(tf.reduce_mean(tf.square(tf.linalg.matvec(test_x, mean) - test_y)))

        hooks, seen = [hvd.BroadcastGlobalVariablesHook(0)], 0
        with v1.train.MonitoredTrainingSession(hooks=hooks) as session:
            try:
                while True:
                    session.run(train)
                    seen += 1
            except tf.errors.OutOfRangeError:
                optimizer.join(session=session)
            weights, final_step, mean_square = session.run([mean, step, error])

    assert seen == epochs * len(range(RANK, batches, SIZE))
    assert final_step == steps
    np.testing.assert_allclose(weights, TRUE_WEIGHTS, atol=0.05)
    assert mean_square < 1.5 * NOISE**2
    assert_same_bits_everywhere(weights)
