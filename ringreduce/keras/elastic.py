"""Elastic training for Keras, with the names of `horovod.tensorflow.keras.elastic`."""

from typing import Any

from ringreduce.core.checks import whole_number
from ringreduce.elastic import ElasticSampler, HostsUpdatedInterrupt, ObjectState, State, run
from ringreduce.keras import keras_2
from ringreduce.keras.backends import backend
from ringreduce.keras.optimizer import wrapper_of, wrappers_in
from ringreduce.keras.wrapper import build, callers, is_built, is_optimizer, parts_of, state_without
from ringreduce.training.stateful import Part
from ringreduce.training.wrapper import VariablesPart, variables_in

__all__ = [
    "CommitStateCallback",
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "KerasState",
    "ObjectState",
    "State",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

_Logs = dict[str, Any] | None


class KerasState(ObjectState):
    """Holds a built model, its optimizer, by default the one from `compile`, and other values."""

    model: Any
    optimizer: Any

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("Model must be built first. Run `model.build(input_shape)`.")
        optimizer = optimizer or getattr(model, "optimizer", None)
        if optimizer is not None and not is_built(optimizer):
            build(optimizer, model.trainable_variables)
        super().__init__(model=model, optimizer=optimizer, **kwargs)

    def on_reset(self) -> None:
        backend.forget_compiled_sizes()
        super().on_reset()

    def _is_changed_in_place(self, value: Any) -> bool:
        is_variable = hasattr(value, "assign") and hasattr(value, "shape")
        return _has_variables(value) or is_variable or super()._is_changed_in_place(value)

    def _parts_of(self, objects: list[Any]) -> list[Part]:
        ours = [each for each in objects if _has_variables(each) or hasattr(each, "assign")]
        others = [each for each in objects if not any(each is own for own in ours)]
        wrappers = wrappers_in(*ours)
        optimizers = list(filter(is_optimizer, ours))
        if unbuilt := [e for e in optimizers if not is_built(e) and not keras_2.is_legacy(e)]:
            raise ValueError(
                f"the optimizer {unbuilt[0].name} has no variables yet. Call its build()."
            )
        # Each wrapper has the variables that it trains and its optimizer's, local ones too.
        for wrapper in wrappers:
            wrapper.see_variables()
        known = {backend.key_of(v) for each in wrappers for v in each.variables}
        rest = variables_in([each for each in ours if not is_optimizer(each)])
        rest += [v for each in optimizers if not _is_wrapped(each) for v in state_without(each, [])]
        rest = list({backend.key_of(v): v for v in rest if backend.key_of(v) not in known}.values())
        parts = [part for each in wrappers for part in each.state([]).parts]
        return [*parts, VariablesPart(backend, rest), *super()._parts_of(others)]

    def _wait_for_work(self) -> None:
        backend.in_order(tuple)()

    def _forget_work(self) -> None:
        backend.forget_failed_work()


class TensorFlowKerasState(KerasState):
    """`KerasState`, under its name in `horovod.tensorflow.elastic`. `backend` has no effect."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(model, optimizer, **kwargs)


def _has_variables(thing: Any) -> bool:
    return is_optimizer(thing) or isinstance(thing, keras_2.in_either("layers.Layer"))


def _is_wrapped(optimizer: Any) -> bool:
    return wrapper_of(parts_of(optimizer)[0]) is not None


class _StateCallback(keras_2.EitherCallback):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class _Counting(_StateCallback):
    def set_model(self, model: Any) -> None:
        """It goes before the other callbacks, so that a commit has counted what it holds."""
        super().set_model(model)
        if held := next(callers(keras_2.in_either("callbacks.CallbackList")), None):
            held.callbacks = sorted(
                held.callbacks, key=lambda each: not isinstance(each, _Counting)
            )


class UpdateBatchStateCallback(_Counting):
    """Counts the epoch's batches in `state.batch`, and cuts a resumed epoch short by that many."""

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        self._done_before, self._has_cut_short = self.state.batch, False

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        done, steps = self._done_before + batch + 1, self.params.get("steps")
        self.state.batch = done
        if self._done_before and steps and done >= steps and not self.model.stop_training:
            # This is the only way to end an epoch early. It is taken back before others see it.
            self.model.stop_training = self._has_cut_short = True

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._go_on()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._go_on()
        self.state.batch = 0

    def _go_on(self) -> None:
        if getattr(self, "_has_cut_short", False):
            self.model.stop_training = self._has_cut_short = False


class UpdateEpochStateCallback(_Counting):
    """Counts the finished epochs in `state.epoch`."""

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self.state.epoch += 1


class CommitStateCallback(_StateCallback):
    """Commits after every so many batches, and after each epoch."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = whole_number(batches_per_commit, "batches_per_commit", minimum=1)

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._batches = 0

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batches += 1
        # A resumed epoch cannot be empty, so its last batch is committed only with its end.
        is_last = getattr(self.state, "batch", 0) >= (self.params.get("steps") or float("inf"))
        if self._batches % self.batches_per_commit == 0 and not is_last:
            self._commit()

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._commit()

    def _commit(self) -> None:
        _ = self.model  # On JAX, this puts the values back into the variables.
        self.state.commit()
