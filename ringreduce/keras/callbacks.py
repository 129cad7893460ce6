"""Horovod's callbacks for `fit`, and one for ranks with different numbers of batches.

They find every wrapped optimizer that the model or its layers hold, also in lists and dicts. If
`model.optimizer` is not one of them, the learning-rate callbacks set the largest rate, and the
others keep their ratio to it.

With the broadcast, join or metric callback, what any other callback does on one rank reaches all,
if every `fit` has the same `epochs`. Weights and state are copied at the start and end of training
and of each epoch, so a change between two batches gets only the replica check's notice. Of
different changes, the root's counts, or else the lowest rank's. That costs a few checksums in each
epoch, and one small allreduce in each batch if a callback acts on batches. At the third batch the
ranks compare all trained weights, which shows an optimizer that was left unwrapped.
"""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import ringreduce as rr
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.groups.process_sets import group_of
from ringreduce.core.notices import logger
from ringreduce.core.process import ending
from ringreduce.keras import keras_2
from ringreduce.keras.backends import backend
from ringreduce.keras.fitting import Fit, Team
from ringreduce.keras.optimizer import join_all, wrapper_of, wrappers_in
from ringreduce.keras.wrapper import callers, leaves
from ringreduce.training.wrapper import variables_in

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "JoinCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

_Logs = dict[str, Any] | None
# Ranks may differ for this many updates, which is more than any one batch makes.
_UNTIL_BROADCAST = 1 << 30


class _Collective(keras_2.EitherCallback):
    """A callback that every rank has. The first of them in a `fit` keeps the ranks together."""

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        if not all(wrapper.has_stepped for wrapper in wrappers_in(model)):
            model.train_function = None  # One that was compiled before wrapping would not average.
        if self._needs_other_ranks() and (
            held := next(callers(keras_2.in_either("callbacks.CallbackList")), None)
        ):
            self._enlist(Fit.around(held, self.model))

    def _needs_other_ranks(self) -> bool:
        return True

    def _enlist(self, fit: Fit) -> None:
        fit.harmless.append(self)


class BroadcastGlobalVariablesCallback(_Collective):
    """Gives every rank `root_rank`'s weights and optimizer state: before the first batch or, if
    the model is built only then, after it."""

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._local = [] if local_variables is None else variables_in([local_variables])

    def register_local_var(self, var: Any) -> None:
        """Each rank keeps its own `var`."""
        self._local.append(var)

    def set_model(self, model: Any) -> None:
        # elastic.run has done it, and a newcomer must not ask for it again by itself.
        self.broadcast_done |= ending.policy.rolls_back
        super().set_model(model)
        if backend.chose_xla_by_itself() and model.jit_compile:
            model.jit_compile, model.train_function = False, None
            if rr.rank() == 0:
                logger.warning("turned jit_compile off, since ringreduce cannot run under XLA")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        # on_train_begin is too early, since a later callback may still restore a backup there.
        if not self.broadcast_done:
            backend.in_order(self._broadcast_if_built)()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            team = Team(self.model, self._local)
            self._broadcast(team)
            for wrapper in team.wrappers:
                wrapper.averager.grace = 0

    def _needs_other_ranks(self) -> bool:
        """Once it is done, one rank alone may use it again for a model that is not distributed."""
        return not self.broadcast_done or bool(wrappers_in(self.model))

    def _enlist(self, fit: Fit) -> None:
        super()._enlist(fit)
        fit.root_rank, fit.local = self.root_rank, self._local

    def _broadcast_if_built(self) -> None:
        team = Team(self.model, self._local)
        if team.process_set.included() is False:
            self.broadcast_done = True
            return
        built = all(layer.built for layer in self.model._flatten_layers())
        if all(gather_objects(team.group, built, "the start of fit")):
            self._broadcast(team)
            return
        for wrapper in team.wrappers:
            wrapper.averager.grace = _UNTIL_BROADCAST

    def _broadcast(self, team: Team) -> None:
        team.spread(self.root_rank)
        self.broadcast_done = True


class JoinCallback(_Collective):
    """Joins every wrapped optimizer of the model after each epoch's last batch.

    On PyTorch and JAX, `fit` needs a batch on every rank. One with none calls the optimizer's
    `join` for each epoch instead.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_training = False

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if not wrappers_in(self.model):
            raise TypeError("JoinCallback needs a model compiled with a DistributedOptimizer")
        self._is_training = True

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._join()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._join()

    def _enlist(self, fit: Fit) -> None:
        super()._enlist(fit)
        fit.join = self._join

    def _join(self) -> None:
        if self._is_training:
            self._is_training = False
            if wrappers := [each for each in wrappers_in(self.model) if each.takes_part]:
                join_all(wrappers, [self.model])


class MetricAverageCallback(_Collective):
    """Averages the metrics over all ranks after each epoch, for the callbacks that follow it."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {
            name: np.asarray(value, np.float64)
            for name, value in logs.items()
            if _is_numeric(value)
        }
        purpose = "an epoch's metrics; with uneven data, put a JoinCallback first"
        everyone = backend.in_order(gather_objects)(group_of(rr.global_process_set), own, purpose)
        for name in own:
            mean = np.mean([metrics[name] for metrics in everyone if name in metrics], axis=0)
            logs[name] = mean if mean.ndim else float(mean)


def _is_numeric(value: object) -> bool:
    return isinstance(value, numbers.Real | np.ndarray) or keras.ops.is_tensor(value)


class LearningRateScheduleCallback(keras_2.EitherCallback):
    """From `start_epoch` until before `end_epoch`, sets the learning rate to `initial_lr` times
    `multiplier(epoch)`. A number as the multiplier is a factor for each epoch.

    Without `staircase` it does so at every batch, with a fractional epoch. `momentum_correction`
    scales the velocities along, since Keras's include the learning rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier if callable(multiplier) else lambda e: multiplier ** (e - start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self._epoch = 0
        self._shares: list[tuple[Any, float]] = []  # each optimizer, and its part of the rate

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._shares = []
        if self.staircase or self.steps_per_epoch:
            return
        # All ranks must use the same number of steps, or their learning rates would differ.
        process_set = Team(self.model, []).process_set
        steps = [self.params.get("steps")]
        if process_set.included():
            steps = backend.in_order(gather_objects)(group_of(process_set), steps[0], "steps")
        if None in steps:
            raise ValueError(
                f"an epoch's length is unknown. Pass steps_per_epoch to {type(self).__name__}."
            )
        self.steps_per_epoch = max(steps)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        has_ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or has_ended or (self.staircase and batch > 0):
            return
        epoch = self._epoch if self.staircase else self._epoch + batch / (self.steps_per_epoch or 1)
        if not self._shares:  # The ranks' rates are not sure to be equal before this point.
            largest = self._learning_rate()
            self._shares = [
                (o, _rate_of(o) / largest if largest else 1) for o in self._optimizers()
            ]
        _ = self.model  # On JAX, this puts the optimizers' state back into their variables.
        for optimizer, share in self._shares:
            self._set_rate(optimizer, share * self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._learning_rate()

    def _optimizers(self) -> list[Any]:
        """A model that has optimizers of its own usually leaves the one from `compile` unused."""
        compiled = self.model.optimizer
        wrappers = [] if wrapper_of(compiled) else wrappers_in(self.model)
        chosen = [wrapper.optimizer for wrapper in wrappers] or [compiled]
        return [leaf for optimizer in chosen for leaf in leaves(optimizer)]

    def _learning_rate(self) -> float:
        return max(map(_rate_of, self._optimizers()))

    def _set_rate(self, optimizer: Any, rate: float) -> None:
        before = _rate_of(optimizer)
        optimizer.learning_rate = rate
        if self.momentum_correction and getattr(optimizer, "momentum", None) and before:
            factor = _rate_of(optimizer) / before
            velocities = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", []))
            if keras_2.is_legacy(optimizer):
                velocities = keras_2.velocities_of(optimizer)
            for velocity in velocities if factor != 1 else ():
                if velocity is not None:
                    velocity.assign(velocity * factor)


def _rate_of(optimizer: Any) -> float:
    return float(keras.ops.convert_to_numpy(optimizer.learning_rate))


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate evenly from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # This counts the batch that is about to run, so that the last one has the full rate.
            done = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs
            return (1 + done * (rr.size() - 1)) / rr.size()

        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and rr.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has reached {self._learning_rate():g}.")


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):  # type: ignore[misc]
    """A ModelCheckpoint that keeps only the best model. Set its `filepath` before `fit`."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        valid = ".weights.h5" if save_weights_only else ".keras"
        super().__init__(valid, monitor, verbose, True, save_weights_only, mode, save_freq)
        self.filepath: Any = None

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save to. Set its filepath.")
        self.filepath = str(self.filepath)
