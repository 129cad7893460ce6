"""Makes a Keras optimizer average, in place, so that it keeps its state and is saved as itself."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.groups.world import is_initialized
from ringreduce.core.notices import logger
from ringreduce.core.ops import Adasum, Average
from ringreduce.core.tensors.compression import Compression
from ringreduce.horovod_api.options import gradient_arithmetic, weights_in
from ringreduce.keras import keras_2
from ringreduce.keras.backends import backend
from ringreduce.keras.wrapper import KerasWrapper, build, callers, innermost, is_optimizer, parts_of
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.relaxed.rule import refuse_rule
from ringreduce.training.wrapper import variables_in


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    skip_nonfinite: bool = False,
    replicas_to_aggregate: None = None,
    max_staleness: int = 0,
) -> Any:
    """Make `optimizer` apply the average of all ranks' gradients, and return it.

    `name`, the devices and the groups have no effect.

    It is changed in place, and averages before clipping. Steps and replicas are first compared at
    the second update. A function that was traced before keeps its old step, and so does a fitted
    model until `compile` or the broadcast callback.

    `apply`, `apply_gradients` and, on JAX, `stateless_apply` take `samples`; `fit` passes none. The
    optimizer gains `global_step`, `skipped_steps`, `flush()`, `join(model)` and
    `register_local_var(var)`.

    A `LossScaleOptimizer` works inside it, around it, or as the one that `compile` adds. With a
    `MultiOptimizer`, wrap that and not its parts. Keras's own `gradient_accumulation_steps`
    communicates at every pass. A gradient that is None on some ranks counts as zeros, except under
    JAX's `jit`, where it raises.

    It refuses `Adasum`, `replicas_to_aggregate` and `max_staleness`.
    """
    refuse_rule(replicas_to_aggregate, max_staleness, "Keras")
    how = gradient_arithmetic(op, gradient_predivide_factor)
    how = replace(how, compression=backend.compressor_for_arrays(compression))
    options = AveragerOptions(
        how, backward_passes_per_step, skip_nonfinite, process_set, average_aggregated_gradients
    )
    return distribute(optimizer, options, sparse_as_dense, scale_local_gradients)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """A DistributedOptimizer that leaves the weights of `local_layers` to each rank."""
    local = weights_in(local_layers)
    how = (compression, sparse_as_dense, gradient_predivide_factor, op)
    passes = (backward_passes_per_step, average_aggregated_gradients)
    DistributedOptimizer(
        optimizer, name, "", "", *how, *passes, 0, groups, process_set, scale_local_gradients
    )
    for variable in local:
        optimizer.register_local_var(variable)
    return optimizer


def distribute(
    optimizer: Any, options: AveragerOptions, sparse_as_dense: bool, scale_local: bool
) -> Any:
    if not is_optimizer(optimizer):
        raise TypeError(
            "the optimizer must be one of Keras or, in ringreduce.tensorflow, of "
            f"tf.compat.v1.train, not {type(optimizer).__module__}.{type(optimizer).__name__}. "
            "With any other, use a DistributedGradientTape."
        )
    if options.how.op is Adasum:
        raise ValueError(
            "a Keras optimizer does not take op=Adasum. Pass it to a DistributedGradientTape or to "
            "a tf.compat.v1 optimizer, or use op=Average."
        )
    if wrapper_of(optimizer):
        raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
    if keras_2.owns(optimizer) and keras.config.backend() != "tensorflow":
        raise TypeError("this optimizer is tf_keras's. Set KERAS_BACKEND to tensorflow.")
    wrapper = KerasWrapper(optimizer, options, sparse_as_dense, scale_local)
    for each in (optimizer, innermost(optimizer)):
        _attach(each, wrapper)
    return optimizer


def wrapper_of(optimizer: Any) -> KerasWrapper | None:
    return optimizer._wrapper if isinstance(optimizer, _Averaging) else None


def wrappers_in(*things: Any) -> list[KerasWrapper]:
    """Find the wrappers in optimizers, models and what they hold, in one order on all ranks."""
    found: dict[KerasWrapper, None] = {}
    for optimizer in _optimizers_in(things, set()):
        for part in parts_of(optimizer):
            _follow_loss_scale(part)
            if wrapper := wrapper_of(part):
                found[wrapper] = None
    return list(found)


def _optimizers_in(thing: Any, seen: set[int]) -> Iterator[Any]:
    if is_optimizer(thing):
        yield thing
    layers = keras_2.in_either("layers.Layer")
    if id(thing) in seen or not isinstance(thing, (*layers, Mapping, list, tuple)):
        return
    seen.add(id(thing))
    held: Any = thing
    if isinstance(thing, layers):
        # Sort by name, since the order of creation differs on a rank that has loaded its model.
        own = [
            value for name, value in sorted(vars(thing).items()) if not name.startswith("_self_")
        ]
        inner = thing._flatten_layers(include_self=False, recursive=False)  # type: ignore[attr-defined]
        held = [getattr(thing, "optimizer", None), *own, *inner]
    elif isinstance(thing, Mapping):
        held = [thing[key] for key in sorted(thing, key=str)]
    for each in held:
        yield from _optimizers_in(each, seen)


@backend.in_order
def join_all(wrappers: Sequence[KerasWrapper], stateful: Sequence[Any]) -> int:
    local = {key for wrapper in wrappers for key in wrapper.local}
    offered = [each for each in variables_in(stateful) if backend.key_of(each) not in local]
    lasts = []
    for wrapper in wrappers:
        wrapper.see_variables()
        # A rank that has had no data looks for this optimizer's local variables in the list.
        lasts.append(wrapper.join([*offered, *wrapper.local.values()]))
    return lasts[0]


def _follow_loss_scale(outer: Any) -> None:
    """Average in a LossScaleOptimizer too, or a rank that overflows would skip an update alone."""
    if not wrapper_of(outer) and (wrapper := wrapper_of(innermost(outer))):
        _attach(outer, wrapper)
        wrapper.use(outer)


def _attach(optimizer: Any, wrapper: KerasWrapper) -> None:
    if not isinstance(optimizer, _Averaging):
        vars(optimizer)["_wrapper"] = wrapper
        plain: type = type(optimizer)
        object.__setattr__(optimizer, "__class__", _distributed_form(plain))


@functools.cache
def _distributed_form(plain: type) -> type:
    """Keras saves an object by `__class__`, so that stays plain. New instances are plain too."""
    members = {
        "__class__": property(lambda _: plain),
        "__new__": lambda _, *args, **kwargs: plain(*args, **kwargs),
    }
    ours = _Distributed if issubclass(plain, keras.optimizers.Optimizer) else _DistributedKeras2
    return type(f"Distributed{plain.__name__}", (ours, plain), members)


class _Averaging:
    """What a wrapped optimizer gains, in either version of Keras."""

    _wrapper: KerasWrapper
    iterations: Any

    @property
    def global_step(self) -> int:
        """The number of updates applied, which is `iterations`."""
        return int(keras.ops.convert_to_numpy(self.iterations))

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return self._wrapper.averager.policy.skipped_steps

    def register_local_var(self, var: Any) -> None:
        """Each rank has its own `var`, so its gradient is not averaged."""
        self._wrapper.make_local(var)

    @backend.in_order
    def flush(self) -> bool:
        """Apply the passes accumulated so far, if any rank has some. Every rank must call this."""
        self._wrapper.see_variables()
        return self._wrapper.flush()

    def join(self, *stateful: Any) -> int:
        """Call this on every rank after its last batch. Returns the last rank to do so.

        Until then this rank serves the others' updates. Then the trained variables, the optimizer's
        state and the weights of `stateful`, such as the model, are copied from that rank. So is
        the state of their other wrapped optimizers.
        """
        ranks = self._wrapper.averager.options.process_set
        found = wrappers_in(*stateful, self)
        return join_all([w for w in found if w.averager.options.process_set is ranks], stateful)

    def _begin_pass(self) -> None:
        self._wrapper.use(self)
        if not self._wrapper.has_stepped and not all(
            map(wrapper_of, callers(keras_2.loss_scalers()))
        ):
            self._notify_once(
                "a LossScaleOptimizer skips updates by each rank's own gradients, before they are "
                "averaged. Wrap the LossScaleOptimizer itself, and no optimizer within it."
            )
        self._wrapper.has_stepped = True

    def _notify_once(self, text: str) -> None:
        if text not in self._wrapper.notices and is_initialized():
            self._wrapper.notices.add(text)
            if self._wrapper.averager.options.process_set.rank() == 0:
                logger.warning("%s", text)

    def _averages(self) -> bool:
        return self._wrapper.takes_part and not self._wrapper.is_passing_through


class _Distributed(_Averaging, keras.optimizers.Optimizer):  # type: ignore[misc]
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A LossScaleOptimizer, which `compile` may add unasked, clears this on its inner optimizer.
        if name == "loss_scale_factor":
            for outer in callers(keras.optimizers.LossScaleOptimizer):
                _follow_loss_scale(outer)

    def build(self, *args: Any, **kwargs: Any) -> None:
        with backend.making_variables():
            super().build(*args, **kwargs)
        self._wrapper.see_variables()

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        restart_schedules()

    def set_weights(self, weights: Any) -> None:
        super().set_weights(weights)
        restart_schedules()

    def update_step(self, *args: Any, **kwargs: Any) -> Any:
        self._notice_bypass()
        return super().update_step(*args, **kwargs)

    def _backend_update_step(self, *args: Any, **kwargs: Any) -> Any:
        self._notice_bypass()
        return super()._backend_update_step(*args, **kwargs)

    @backend.untraced
    def apply(
        self, grads: Sequence[Any], trainable_variables: Any = None, *, samples: Any = None
    ) -> None:
        """`samples` is the size of this rank's batch, by which the average is then weighted."""
        variables = (
            self._trainable_variables if trainable_variables is None else list(trainable_variables)
        )
        # Keras's own method explains what is wrong with the arguments.
        if not self._averages() or not variables or len(grads) != len(variables):
            super().apply(grads, trainable_variables)
            return
        if not self.built:
            build(self, variables)
        self._check_variables_are_known(variables)
        self._begin_pass()
        samples = self._wrapper.samples_given if samples is None else samples
        backend.step(self._wrapper, list(zip(grads, variables, strict=True)), samples)

    def apply_gradients(self, grads_and_vars: Any, *, samples: Any = None) -> Any:
        # A subclass may override this method without `samples`, so the wrapper carries them.
        self._wrapper.samples_given = samples
        try:
            super().apply_gradients(grads_and_vars)
        finally:
            self._wrapper.samples_given = None
        return self._wrapper.step_variable

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any, *, samples: Any = None
    ) -> Any:
        if not self._averages() or not self.built:
            return super().stateless_apply(optimizer_variables, grads, trainable_variables)
        self._begin_pass()
        return backend.stateless_step(
            self._wrapper, optimizer_variables, grads, trainable_variables, samples
        )

    def _notice_bypass(self) -> None:
        if self._averages():
            self._notify_once(
                f"{self.name} is updating variables without a call of its own apply, so the "
                "gradients are not averaged. Call optimizer.apply or optimizer.apply_gradients."
            )


class _DistributedKeras2(_Averaging):
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A LossScaleOptimizer, which `compile` may add unasked, sets this on its inner optimizer.
        if name == "_is_wrapped_by_loss_scale_optimizer":
            _follow_loss_scale(next(callers(keras_2.loss_scalers())))

    @backend.untraced
    def apply_gradients(
        self, grads_and_vars: Any, *args: Any, samples: Any = None, **kwargs: Any
    ) -> Any:
        """`samples` is the size of this rank's batch, by which the average is then weighted."""
        pairs = list(grads_and_vars)
        if not self._averages() or not pairs:
            return super().apply_gradients(pairs, *args, **kwargs)  # type: ignore[misc]
        build(self, (variable for _, variable in pairs))
        self._begin_pass()
        backend.step(self._wrapper, pairs, samples)
        return self._wrapper.step_variable
