"""Keras's own callbacks on one rank alone, and models with several optimizers."""

import keras
import numpy as np
import pytest
from keras import callbacks as stock

import ringreduce.keras as hvd
from ringreduce.keras import callbacks

from keras_trainers import ONES, QUIETLY, one_weight, weight_of
from support import RANK, SIZE, assert_same_bits_everywhere, notices, only_on, several_ranks

pytestmark = several_ranks
IS_LAST = RANK == SIZE - 1
numpy = keras.ops.convert_to_numpy


def sgd_model(**options):
    return one_weight(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, **options)))


def fit(model, hooks, epochs, labels=ONES[:2], **options):
    """Returns the epochs that ran. Each of the labels is a batch."""
    hooks = [callbacks.BroadcastGlobalVariablesCallback(0), *hooks]
    with notices() as said:
        history = model.fit(
            np.ones_like(labels), labels, 1, epochs, callbacks=hooks, **QUIETLY, **options
        )
    assert said == []
    return history.epoch


@pytest.mark.parametrize("joins", [False, True])
def test_a_nan_on_one_rank_ends_every_ranks_fit_at_that_step(joins):
    model, labels = sgd_model(), ONES.copy()
    labels[1] = np.nan if IS_LAST else 1
    hooks = [*[callbacks.JoinCallback()] * joins, stock.TerminateOnNaN()]
    assert fit(model, [*hooks, callbacks.MetricAverageCallback()], 3, labels) == [0]
    assert model.optimizer.global_step == 2


@only_on(2)
@pytest.mark.parametrize("joins", [False, True])
def test_a_stop_reaches_a_rank_that_has_run_out_of_batches(joins):
    def stop(batch, logs):
        batches.append(batch)
        model.stop_training = len(batches) == 8

    model, batches = sgd_model(), []
    hooks = [stock.LambdaCallback(on_train_batch_end=stop)] * RANK
    hooks += [callbacks.JoinCallback()] * joins
    assert fit(model, hooks, 3, ONES[: [2, 5][RANK]]) == [0, 1]
    assert (model.optimizer.global_step, weight_of(model)) == (8, -6)


def test_early_stopping_on_one_rank_stops_and_restores_all():
    model, early = sgd_model(), stock.EarlyStopping(patience=2, restore_best_weights=True)
    assert fit(model, [early] * IS_LAST, 9, validation_data=(ONES, -ONES)) == [0, 1, 2]
    assert (model.optimizer.global_step, weight_of(model)) == (6, -2)


def test_models_that_the_ranks_train_apart_stay_apart():
    model = one_weight(keras.optimizers.SGD(1.0 + RANK))
    hooks = [callbacks.MetricAverageCallback()]
    hooks += [stock.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)]
    model.fit(ONES[:1], ONES[:1], 1, 3, callbacks=hooks, **QUIETLY)
    assert weight_of(model) == -1 - RANK


def test_one_rank_can_use_a_finished_broadcast_callback_for_a_model_of_its_own():
    hooks = [callbacks.BroadcastGlobalVariablesCallback(0)]
    sgd_model().fit(ONES[:1], ONES[:1], callbacks=hooks, **QUIETLY)
    model = one_weight(keras.optimizers.SGD(1.0))  # on all ranks, so that later names agree
    if IS_LAST:
        model.fit(ONES[:1], ONES[:1], callbacks=hooks, **QUIETLY)
        assert weight_of(model) == -1
    assert hvd.allgather_object(RANK) == list(range(SIZE))


def test_a_plateau_on_one_rank_lowers_every_ranks_rate():
    model, plateau = sgd_model(), stock.ReduceLROnPlateau(factor=0.5, patience=1)
    fit(model, [plateau], 3, validation_data=(ONES, -ONES if IS_LAST else ONES))
    assert (weight_of(model), numpy(model.optimizer.learning_rate)) == (-5, 0.25)


def test_a_scheduler_on_the_root_sets_every_ranks_rate():
    model, scheduler = sgd_model(), stock.LearningRateScheduler(lambda epoch: 2.0 + epoch)
    fit(model, [scheduler] * (RANK == 0), 2)
    assert weight_of(model) == -10


def test_a_backup_on_the_root_resumes_all(folder):
    def run(epochs):
        model, backup = sgd_model(momentum=0.5), stock.BackupAndRestore(folder)
        backup.delete_checkpoint = False
        return fit(model, [backup] * (RANK == 0), epochs), model

    run(1)
    epochs, model = run(2)
    assert (epochs, model.optimizer.global_step, weight_of(model)) == ([1], 4, -6.125)


def test_averaged_weights_that_one_rank_swaps_in_reach_all():
    options = {"use_ema": True, "ema_momentum": 0.3}
    alone, ours = one_weight(keras.optimizers.SGD(1.0, **options)), sgd_model(**options)
    data = {"labels": 0.1 * ONES[:3], "validation_data": (ONES, ONES)}
    fit(alone, [stock.SwapEMAWeights(True)], 2, **data)
    fit(ours, [*[stock.SwapEMAWeights(True)] * (RANK == 0), callbacks.JoinCallback()], 2, **data)
    assert weight_of(ours) == pytest.approx(weight_of(alone), rel=1e-5)
    assert_same_bits_everywhere(*ours.get_weights(), *map(numpy, ours.optimizer.variables))


@only_on(2)
def test_a_rank_that_has_no_data_joins_without_a_fit():
    model = sgd_model()
    if RANK == 0:
        hooks = [callbacks.JoinCallback(), stock.TerminateOnNaN()]
        model.fit(ONES, ONES, 2, 2, callbacks=hooks, **QUIETLY)
    for _ in range(2 * RANK):
        model.optimizer.join(model)
    assert (model.optimizer.global_step, weight_of(model)) == (8, -4)


class Gan(keras.Model):
    """Each part trains one weight, whose gradient is the batch's label."""

    def __init__(self):
        super().__init__()
        self.critic, self.generator = keras.layers.Dense(1), keras.layers.Dense(1)
        self.critic.build([None, 1])
        self.generator.build([None, 1])
        self.built = True

    def call(self, x):
        return self.critic(self.generator(x))

    def compile(self, critic, generator):
        super().compile()
        self.optimizers = [critic]
        self.generator.optimizers = {"own": generator}

    def train_step(self, data):
        for _ in range(3):
            self.optimizers[0].apply([data[1]], [self.critic.kernel])
        self.generator.optimizers["own"].apply([data[1]], [self.generator.kernel])
        return {"label": keras.ops.sum(data[1])}


def gan(wrapped=hvd.DistributedOptimizer):
    model = Gan()
    critic, generator = keras.optimizers.SGD(1.0, 0.5), keras.optimizers.SGD(0.25, 0.5)
    model.compile(hvd.DistributedOptimizer(critic), wrapped(generator))
    model.set_weights([np.full_like(weight, RANK) for weight in model.get_weights()])
    return model, critic, generator


stateful = pytest.mark.skipif(
    keras.config.backend() == "jax", reason="there, fit passes only one optimizer's state"
)


@stateful
def test_the_callbacks_find_every_optimizer(folder):
    def assert_equal_at(steps, model, *optimizers):
        assert [each.global_step for each in optimizers] == steps
        state = [numpy(variable) for each in optimizers for variable in each.variables]
        assert_same_bits_everywhere(*model.get_weights(), *state)

    model, *optimizers = gan()
    fit(model, [callbacks.JoinCallback()], 1, (1 + RANK) * ONES[: 4 if RANK == 0 else 2])
    assert_equal_at([12, 4], model, *optimizers)
    model.save_weights(path := f"{folder}/gan.weights.h5")
    is_built = model.optimizer.built  # the unused one, which only some back ends build

    model, critic, generator = gan()
    if RANK == 0:
        if is_built:
            model.optimizer.build(model.trainable_variables)
        critic.build([model.critic.kernel])
        generator.build([model.generator.kernel])
        model.load_weights(path)
    fit(model, [callbacks.LearningRateScheduleCallback(2.0, 0.5)], 2)
    assert_equal_at([24, 8], model, critic, generator)
    assert [numpy(each.learning_rate) for each in (critic, generator)] == [1, 0.25]


@stateful
def test_an_optimizer_that_was_left_plain_gets_a_notice():
    model, _, _ = gan(wrapped=lambda optimizer: optimizer)
    hooks = [callbacks.BroadcastGlobalVariablesCallback(0)]
    with notices() as said:
        model.fit(ONES, RANK * ONES, 1, callbacks=hooks, **QUIETLY)
    (notice,) = said
    assert f"Parameter {model.generator.kernel.path!r} differs" in notice
