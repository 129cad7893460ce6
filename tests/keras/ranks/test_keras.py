"""`fit` and what goes with it, on the job's back end."""

import json
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

import ringreduce as rr
import ringreduce.keras as hvd
from ringreduce.keras import callbacks

from keras_trainers import ONES, QUIETLY, one_weight, weight_of
from support import RANK, SIZE, assert_same_bits_everywhere, notices, only_on, several_ranks

numpy = keras.ops.convert_to_numpy


def network(normalization, seed):
    keras.utils.set_random_seed(seed)
    parts = [layers.Dense(4), normalization(momentum=0.5), layers.Dense(1, "tanh")]
    return keras.Sequential([keras.Input([3]), *parts])


def test_fit_equals_one_process_and_its_file_resumes_anywhere(folder):
    rng = np.random.default_rng(0)
    x, y = 5 + rng.normal(size=(24 * SIZE, 3)), rng.normal(size=(24 * SIZE, 1))
    alone, ours = network(layers.BatchNormalization, 0), network(hvd.SyncBatchNormalization, RANK)
    alone.compile(keras.optimizers.SGD(0.1, 0.5, global_clipnorm=0.5), "mse")
    ours.compile(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, 0.5, global_clipnorm=0.5)), "mse"
    )
    ours_only = [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]

    def assert_equal_after_fit(ours, steps):
        expected = alone.fit(x, y, 4 * SIZE, 2, **QUIETLY).history["loss"]
        with notices() as said:
            history = ours.fit(x[RANK::SIZE], y[RANK::SIZE], 4, 2, callbacks=ours_only, **QUIETLY)
        assert (ours.optimizer.global_step, said) == (steps, [])
        np.testing.assert_allclose(history.history["loss"], expected, rtol=1e-4)
        for own, theirs in zip(ours.get_weights(), alone.get_weights(), strict=True):
            np.testing.assert_allclose(own, theirs, atol=1e-4)
        assert_same_bits_everywhere(*ours.get_weights())

    assert_equal_after_fit(ours, 12)
    ours.save(path := f"{folder}/model.keras")
    assert_equal_after_fit(hvd.load_model(path), 24)

    def optimizer_in(path):
        config = json.loads(zipfile.ZipFile(path).read("config.json"))["compile_config"][
            "optimizer"
        ]
        return config["module"], config["class_name"], config["registered_name"]

    alone.save(f"{folder}/alone.keras")
    assert optimizer_in(path) == optimizer_in(f"{folder}/alone.keras")
    if RANK == 0 and keras.config.backend() == "jax":  # which starts soonest
        source = (
            "import sys; sys.modules['ringreduce'] = None; import keras; "
            "model = keras.saving.load_model(sys.argv[1]); "
            "print(model.optimizer.iterations.numpy(), "
            "model.layers[1].moving_mean.numpy().tolist())"
        )
        printed = subprocess.check_output(
            [sys.executable, "-W", "error::UserWarning", "-c", source, path], text=True
        )
        assert printed == f"12 {ours.layers[1].moving_mean.numpy().tolist()}\n"


def test_only_one_rank_resumes(folder):
    model = one_weight(keras.optimizers.Adam(0.5))
    if RANK == 0:
        model.optimizer.learning_rate = 0.25
        model.fit(ONES, ONES, 2, **QUIETLY)
    assert hvd.DistributedOptimizer(model.optimizer) is model.optimizer
    model.train_function = None
    model.fit(ONES, ONES, 4, callbacks=[callbacks.BroadcastGlobalVariablesCallback(0)], **QUIETLY)
    assert (model.optimizer.global_step, weight_of(model)) == (6, pytest.approx(-1.5, rel=1e-4))
    assert isinstance(model.optimizer, keras.optimizers.Adam)


def test_a_model_that_the_first_batch_builds():
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse", steps_per_execution=2)
    with notices() as said:
        hooks = [callbacks.BroadcastGlobalVariablesCallback(0), keras.callbacks.TerminateOnNaN()]
        model.fit(ONES, ONES, 2, callbacks=hooks, **QUIETLY)
    assert (model.optimizer.global_step, said) == (4, [])
    assert_same_bits_everywhere(*model.get_weights(), *map(numpy, model.optimizer.variables))


@only_on(2)
def test_epochs_of_different_lengths():
    model = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)))
    own, joining = (
        ONES[: [3, 5][RANK]],
        [callbacks.JoinCallback(), callbacks.MetricAverageCallback()],
    )
    history = model.fit(own, own, 1, 2, callbacks=joining, validation_data=(ONES, ONES), **QUIETLY)
    assert (model.optimizer.global_step, history.history["val_loss"]) == (10, [-4, -8])


@pytest.mark.parametrize("order", ["inside", "outside", "by compile"])
def test_an_overflow_on_one_rank_lowers_every_ranks_loss_scale(order):
    def scaled(optimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer)

    def distributed(optimizer):
        return hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)

    sgd = keras.optimizers.SGD(1.0)
    if order == "by compile":
        model = one_weight("sgd")
        model.dtype_policy = "mixed_float16"
        model.compile(distributed(sgd), model.loss)
    else:
        model = one_weight(
            scaled(distributed(sgd)) if order == "inside" else distributed(scaled(sgd))
        )
    labels = np.float32([[1], [1], [1e36 if RANK == SIZE - 1 else 1], [1], [1], [1], [1]])
    with notices() as said:
        model.fit(ONES[:7], labels, 1, **QUIETLY)
    assert (sgd.global_step, sgd.skipped_steps, weight_of(model), said) == (2, 1, -4, [])
    assert numpy(model.optimizer.dynamic_scale) == 2**14
    sgd.flush()
    assert (model.optimizer.global_step, weight_of(model)) == (3, -5)


def test_local_layers_stay_each_ranks_own():
    own, shared = layers.Dense(1 + RANK), layers.Dense(1)
    x = keras.Input([1])
    model = keras.Model(x, shared(keras.ops.sum(own(x), 1, keepdims=True)))
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.Adam(), local_layers=own)
    model.compile(optimizer, "mse")
    before, hooks = (
        own.get_weights()[0],
        [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.JoinCallback()],
    )
    with notices() as said:
        model.fit(ONES, 9 * ONES, 2, callbacks=hooks, **QUIETLY)
    assert (own.get_weights()[0] != before).all()
    assert said == []
    assert_same_bits_everywhere(*shared.get_weights())


def test_warmup_and_decay_with_momentum_correction():
    model, rates = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(9.0, 0.5))), []

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            rates.append(numpy(self.model.optimizer.learning_rate).item())

    schedule = [
        callbacks.LearningRateWarmupCallback(1.0, warmup_epochs=2),
        callbacks.LearningRateScheduleCallback(1.0, 0.1, start_epoch=2),
    ]
    history = model.fit(ONES, ONES, 4, 4, callbacks=[*schedule, Recorder()], **QUIETLY)
    warmup = np.linspace(1 / SIZE, 1, 5)[1:]
    np.testing.assert_allclose(rates, [*warmup, 1, 1, 0.1, 0.1], rtol=1e-6)
    assert history.history["lr"] == rates[1::2]
    # As if the velocity were a sum of gradients, which the current rate multiplies.
    velocities = 2 - 0.5 ** np.arange(8)
    assert weight_of(model) == pytest.approx(-(velocities * rates).sum(), rel=1e-5)


def test_the_best_model_is_kept(folder):
    model, best = (
        one_weight(keras.optimizers.SGD(1.0)),
        callbacks.BestModelCheckpoint("val_loss", 0, True),
    )
    with pytest.raises(ValueError, match="Set its filepath"):
        best.on_train_begin()
    best.filepath = f"{folder}/best.weights.h5"
    model.fit(ONES, ONES, 8, 3, validation_data=(ONES, -ONES), callbacks=[best], **QUIETLY)
    model.load_weights(best.filepath)
    assert weight_of(model) == -1


def test_masked_positions_do_not_count_in_the_statistics():
    everyone = np.random.default_rng(0).normal(size=(2 * SIZE, 3, 2)).astype(np.float32)
    mask = np.arange(3) < np.arange(2 * SIZE)[:, None]
    x, own = keras.ops.convert_to_tensor, slice(2 * RANK, 2 * RANK + 2)
    expected = layers.BatchNormalization()(x(everyone), training=True, mask=x(mask))
    result = hvd.SyncBatchNormalization()(x(everyone[own]), training=True, mask=x(mask[own]))
    np.testing.assert_allclose(numpy(result), numpy(expected)[own], atol=1e-4)


def test_collectives_give_the_back_ends_tensors():
    assert keras.ops.is_tensor(hvd.allreduce(1.0))
    assert numpy(hvd.allreduce(RANK + 1, average=False)) == SIZE * (SIZE + 1) // 2
    assert numpy(hvd.allreduce(RANK)) == (SIZE - 1) // 2
    long = np.full(20_000, 1.0001, np.float32)  # or on a GPU it would travel as it is
    assert (numpy(hvd.allreduce(long, compression=hvd.Compression.fp16)) == 1).all()
    assert numpy(hvd.allgather([RANK])).tolist() == hvd.allgather_object(RANK)
    assert numpy(hvd.broadcast(RANK, SIZE - 1)) == SIZE - 1
    assert numpy(hvd.reducescatter(np.arange(SIZE, dtype=np.float32))).tolist() == [RANK]


@several_ranks
def test_a_rank_outside_the_process_set_trains_alone():
    others = hvd.add_process_set(range(1, SIZE))
    model = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), process_set=others))
    hooks = [callbacks.BroadcastGlobalVariablesCallback(1), callbacks.JoinCallback()]
    model.fit(ONES, RANK * ONES, 8, callbacks=hooks, **QUIETLY)
    assert weight_of(model) == (-SIZE / 2 if RANK else 0)
    hvd.remove_process_set(others)


@only_on(2)
def test_a_rank_with_no_data_needs_the_model_to_join():
    model = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)))
    if RANK == 1:
        model.train_on_batch(ONES, ONES)
    with pytest.raises(
        hvd.MismatchError if RANK else ValueError, match=r"optimizer\.join\(model\)"
    ):
        model.optimizer.join()


def test_the_wrong_optimizer_for_a_front_end():
    with pytest.raises(TypeError, match=r"ringreduce\.keras\.$"):
        rr.DistributedOptimizer(keras.optimizers.SGD())
    with pytest.raises(TypeError, match="only once"):
        hvd.DistributedOptimizer(
            keras.optimizers.LossScaleOptimizer(hvd.DistributedOptimizer(keras.optimizers.SGD()))
        )


def test_a_subclass_keeps_its_apply_gradients():
    class Doubling(keras.optimizers.SGD):
        def apply_gradients(self, pairs):
            return super().apply_gradients([(2 * grad, variable) for grad, variable in pairs])

    w, optimizer = keras.Variable(0.0), hvd.DistributedOptimizer(Doubling(1.0))
    optimizer.apply_gradients([(keras.ops.array(RANK + 1.0), w)], samples=int(RANK == 0))
    assert numpy(w) == -2


needs_multi = pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has no MultiOptimizer"
)


@needs_multi
def test_a_loss_scale_around_wrapped_parts_gets_a_notice():
    parts = keras.optimizers.OptimizerMap(hvd.DistributedOptimizer(keras.optimizers.SGD()))
    with notices() as said:
        multi = keras.optimizers.MultiOptimizer(parts)
        one_weight(keras.optimizers.LossScaleOptimizer(multi)).train_on_batch(ONES, ONES)
    (notice,) = said
    assert "Wrap the LossScaleOptimizer itself" in notice


@needs_multi
def test_a_multi_optimizer_that_is_wrapped_after_a_fit():
    optimizers = keras.optimizers.OptimizerMap(default_optimizer=keras.optimizers.SGD(1.0))
    model = one_weight(keras.optimizers.MultiOptimizer(optimizers))
    model.fit(ONES, 0 * ONES, 8, **QUIETLY)
    hvd.DistributedOptimizer(model.optimizer)
    broadcast = callbacks.BroadcastGlobalVariablesCallback(0)
    model.fit(ONES, 2 * RANK * ONES, 4, callbacks=[broadcast], **QUIETLY)
    assert (weight_of(model), model.optimizer.global_step) == (-2 * (SIZE - 1), 3)


def test_keras_classes_are_left_as_they_are():
    hvd.DistributedOptimizer(keras.optimizers.SGD())
    assert "ringreduce" not in keras.optimizers.LossScaleOptimizer.__init__.__globals__["__name__"]


@pytest.mark.parametrize("kind", ["Adam", "Adafactor", "Muon", "Nadam"])
def test_state_belongs_to_a_variable_whatever_its_name(kind):
    local, shared = (keras.Variable(np.ones((2, 2)), name=n) for n in ("scale", "scale_shared"))
    optimizer = getattr(keras.optimizers, kind)()
    optimizer.build([local, shared])
    hvd.DistributedOptimizer(optimizer).register_local_var(local)
    state = [variable for variable in optimizer.variables if len(variable.shape)]
    for variable in state:
        variable.assign(np.full(variable.shape, RANK))
    hvd.broadcast_optimizer_state(optimizer, 0)
    found = {("shared" in variable.name, numpy(variable).max()) for variable in state}
    assert found == {(True, 0), (False, RANK)}


def test_a_users_compressor_gets_the_back_ends_tensors():
    seen = []

    class Halves:
        def compress(self, tensor):
            seen.append(keras.ops.is_tensor(tensor))
            return keras.ops.cast(tensor, "float16"), None

        def decompress(self, tensor, context):
            seen.append(keras.ops.is_tensor(tensor))
            return keras.ops.cast(tensor, "float32")

    model = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=Halves()))
    model.train_on_batch(ONES, 1.0001 * ONES)
    assert (weight_of(model), numpy(hvd.allreduce(1.0001, compression=Halves()))) == (-1, 1)
    assert seen == [True] * 4


@several_ranks
def test_a_refused_broadcast_names_the_variable():
    variables = [keras.Variable(0.0), keras.Variable(np.zeros(1 + (RANK == 1)), name="table")]
    with pytest.raises(hvd.MismatchError, match=r"'table \(variable 1\)' is float\d+ \(2,\), but"):
        hvd.broadcast_variables(variables, 0)


def test_an_update_that_bypasses_apply_gets_a_notice():
    w, optimizer = keras.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD())
    with notices() as said:
        for _ in range(2):
            keras.optimizers.SGD.apply(optimizer, [keras.ops.array(1.0)], [w])
    (notice,) = said
    assert "the gradients are not averaged" in notice


@several_ranks
def test_replicas_are_compared_straight_after_a_load(folder):
    model = one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)))
    model.fit(ONES[:5], ONES[:5], 1, **QUIETLY)
    model.set_weights([np.full((1, 1), RANK)])
    model.save_weights(path := f"{folder}/own.weights.h5")
    model.load_weights(path)
    with notices() as said:
        model.train_on_batch(ONES[:1], ONES[:1])
    (notice,) = said
    assert "not equal at global step 5" in notice
