"""`fit`, saving and batch normalisation in tf_keras, on two ranks."""

import numpy as np
import pytest
import tensorflow as tf

import ringreduce.tensorflow.keras as hvd

from support import RANK, SIZE, assert_same_bits_everywhere

keras = tf.keras
QUIETLY = {"verbose": 0, "shuffle": False}
X = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
Y = X @ np.float32([[1], [2], [3]])

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
both_kinds = pytest.mark.parametrize("kinds", [keras.optimizers, keras.optimizers.legacy])


def model_with(optimizer, seed=0, norm=keras.layers.Identity):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(2), norm(), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse")
    return model


def flat(model):
    return np.concatenate([each.ravel() for each in model.get_weights()])


def fit(model, *callbacks, epochs=2):
    own = X[RANK::SIZE], Y[RANK::SIZE]
    return model.fit(*own, 8 // SIZE, epochs, callbacks=list(callbacks), **QUIETLY)


@both_kinds
def test_fit_with_batch_normalisation_equals_one_process(kinds):
    alone = model_with(kinds.SGD(0.05, 0.5), norm=keras.layers.BatchNormalization)
    expected = alone.fit(X, Y, 8, 2, **QUIETLY).history["loss"]
    optimizer = hvd.DistributedOptimizer(kinds.SGD(0.05, 0.5))
    ours = model_with(optimizer, RANK, hvd.SyncBatchNormalization)
    callbacks = hvd.callbacks
    history = fit(
        ours, callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()
    )
    assert optimizer.global_step == 4
    np.testing.assert_allclose(flat(ours), flat(alone), atol=1e-5)
    np.testing.assert_allclose(history.history["loss"], expected, rtol=1e-5)
    assert_same_bits_everywhere(flat(ours))


@both_kinds
@pytest.mark.parametrize("name", ["model.keras", "model.h5", "saved_model"])
def test_a_saved_model_goes_on_from_its_step(kinds, name, folder):
    model = model_with(hvd.DistributedOptimizer(kinds.Adam(0.1)), norm=hvd.SyncBatchNormalization)
    fit(model)
    model.save(f"{folder}/{name}")
    loaded = hvd.load_model(f"{folder}/{name}")
    assert isinstance(loaded.layers[1], hvd.SyncBatchNormalization)
    fit(loaded, hvd.callbacks.BroadcastGlobalVariablesCallback(0))
    assert_same_bits_everywhere(flat(loaded))
    if name == "model.h5" or (name, kinds) == ("model.keras", keras.optimizers):  # Others drop it.
        fit(model)
        assert loaded.optimizer.global_step == 8
        np.testing.assert_allclose(flat(loaded), flat(model), atol=1e-6)


@both_kinds
def test_a_model_that_is_built_by_its_first_batch(kinds):
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(kinds.Adam(0.1)), "mse")
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), keras.callbacks.TerminateOnNaN())
    assert_same_bits_everywhere(flat(model))


@both_kinds
def test_state_that_only_rank_0_has_reaches_all(kinds):
    model = model_with(optimizer := kinds.Adam(0.1), RANK)
    if RANK == 0:
        model.fit(X, Y, 4, **QUIETLY)
    hvd.DistributedOptimizer(optimizer)
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0))
    assert optimizer.global_step == 8
    assert_same_bits_everywhere(flat(model))


@both_kinds
def test_uneven_data_warm_up_and_a_stop_on_one_rank(kinds, folder):
    model = model_with(hvd.DistributedOptimizer(kinds.SGD(0.01, 0.9)))
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(model, "stop_training", epoch == 1)
    )
    best = hvd.callbacks.BestModelCheckpoint("loss")
    best.filepath = f"{folder}/best.keras"
    callbacks = [hvd.callbacks.JoinCallback(), hvd.callbacks.LearningRateWarmupCallback(0.01, 2)]
    rows = 4 + 4 * RANK
    history = model.fit(
        X[:rows], Y[:rows], 2, 5, callbacks=callbacks + [stop, best] * RANK, **QUIETLY
    )
    assert (len(history.epoch), model.optimizer.global_step) == (2, 8)
    assert model.optimizer.lr.numpy() == pytest.approx(0.01)
    assert tf.io.gfile.exists(best.filepath) == bool(RANK)
    assert_same_bits_everywhere(flat(model))


@both_kinds
@pytest.mark.parametrize("wraps_outer", [False, True])
def test_an_overflow_on_one_rank_is_skipped_on_all(kinds, wraps_outer):
    scaling, w = keras.mixed_precision.LossScaleOptimizer, tf.Variable(0.0)
    inner = kinds.SGD(1.0)
    wrap = hvd.DistributedOptimizer
    optimizer = wrap(scaling(inner)) if wraps_outer else scaling(wrap(inner))
    step = tf.function(lambda grad: optimizer.apply_gradients([(grad, w)]))
    for grad in (RANK, np.inf if RANK else 1, 1):
        step(tf.constant(grad, tf.float32))
    assert (w.numpy(), optimizer.global_step, optimizer.skipped_steps) == (-1.5, 2, 1)
    assert optimizer.loss_scale == 2**14


@both_kinds
def test_an_elastic_state_restores_the_optimizer(kinds):
    model = model_with(hvd.DistributedOptimizer(kinds.Adam(0.1)))
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    fit(model, hvd.elastic.CommitStateCallback(state), hvd.elastic.UpdateEpochStateCallback(state))
    fit(model)
    first = flat(model)
    state.restore()
    assert (state.epoch, model.optimizer.global_step) == (2, 4)
    fit(model)
    assert flat(model).tobytes() == first.tobytes()
