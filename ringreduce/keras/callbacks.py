"""Horovod's callbacks for `fit`, and one for ranks with different numbers of batches."""

import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import ringreduce as rr
from ringreduce.core.notices import logger
from ringreduce.core.objects import gather_objects
from ringreduce.core.process_sets import group_of
from ringreduce.keras.backends import backend
from ringreduce.keras.collectives import broadcast_variables, ranks_and_locals, spread_state
from ringreduce.keras.optimizer import wrapper_of
from ringreduce.keras.wrapper import innermost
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


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):  # type: ignore[misc]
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
        super().set_model(model)
        if (wrapper := wrapper_of(getattr(model, "optimizer", None))) and not wrapper.has_stepped:
            model.train_function = None  # one that was compiled before wrapping would not average
        if backend.chose_xla_by_itself() and model.jit_compile:
            model.jit_compile, model.train_function = False, None
            if rr.rank() == 0:
                logger.warning("turned jit_compile off, since ringreduce cannot run under XLA")

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        # Not in on_train_begin, where a later callback may still restore a backup.
        if not self.broadcast_done:
            backend.in_order(self._broadcast_if_built)()

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if not self.broadcast_done:
            self._broadcast()

    def _broadcast_if_built(self) -> None:
        process_set, _ = ranks_and_locals(self.model.optimizer)
        if process_set.included() is False:
            self.broadcast_done = True
            return
        built = all(layer.built for layer in self.model._flatten_layers())
        if all(gather_objects(group_of(process_set), built, "the start of fit")):
            self._broadcast()
        elif wrapper := wrapper_of(self.model.optimizer):
            wrapper.averager.grace = self.model.steps_per_execution

    def _broadcast(self) -> None:
        model = self.model
        process_set, local = ranks_and_locals(model.optimizer)
        own = set(map(backend.key_of, local + self._local))
        shared = [weight for weight in model.weights if backend.key_of(weight) not in own]
        broadcast_variables(shared, self.root_rank, process_set)
        if model.optimizer is not None:
            spread_state(model.optimizer, self.root_rank, model, self._local)
        self.broadcast_done = True


class JoinCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Calls `optimizer.join(model)` after each epoch's last batch. Put it before the callbacks that
    communicate or save."""

    def __init__(self) -> None:
        super().__init__()
        self._is_training = False

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if not wrapper_of(self.model.optimizer):
            raise TypeError("JoinCallback needs a model compiled with a DistributedOptimizer")
        self._is_training = True

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._join()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._join()

    def _join(self) -> None:
        if self._is_training:
            self._is_training = False
            self.model.optimizer.join(self.model)


class MetricAverageCallback(keras.callbacks.Callback):  # type: ignore[misc]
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


class LearningRateScheduleCallback(keras.callbacks.Callback):  # type: ignore[misc]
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

    def on_train_begin(self, logs: _Logs = None) -> None:
        if self.staircase or self.steps_per_epoch:
            return
        # The same on all ranks, or their learning rates would differ.
        process_set, _ = ranks_and_locals(self.model.optimizer)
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
        before, optimizer = self._learning_rate(), innermost(self.model.optimizer)
        optimizer.learning_rate = self.initial_lr * self.multiplier(epoch)
        if self.momentum_correction and getattr(optimizer, "momentum", None) and before:
            factor = self._learning_rate() / before
            velocities = getattr(optimizer, "momentums", getattr(optimizer, "_momentums", []))
            for velocity in velocities if factor != 1 else ():
                if velocity is not None:
                    velocity.assign(velocity * factor)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._learning_rate()

    def _learning_rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))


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
            # Counting the batch that is about to run, so that the last one has the full rate.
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
