"""Keras on JAX, whose compiled steps take and return the variables' values."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

import ringreduce.jax
from ringreduce.core.tensors.arrays import Array
from ringreduce.jax import bridge
from ringreduce.keras.backends.base import Backend, Function, OptimizerAccess
from ringreduce.training.variables import Gradients
from ringreduce.training.wrapper import Pairs


class _Jax(Backend):
    front_end = ringreduce.jax

    array_of = staticmethod(bridge.array_of)
    tensor_of = staticmethod(bridge.tensor_of)
    working_on = staticmethod(bridge.working_on)
    forget_failed_work = staticmethod(bridge.forget_failed_work)
    forget_compiled_sizes = staticmethod(jax.clear_caches)

    def in_order(self, function: Function) -> Function:
        return bridge.in_order(function)  # type: ignore[return-value]

    def compressor_for_front_end(self, compression: Any) -> Any:
        return self.compressor_for_arrays(compression)

    def step(self, wrapper: OptimizerAccess, pairs: Pairs, samples: Any) -> None:
        given = wrapper.by_place(pairs)
        if bridge.is_traced(given):
            _assign(
                wrapper, given, functools.partial(self.stateless_step, wrapper, samples=samples)
            )
        else:
            bridge.in_order(wrapper.step)(given, samples)

    def update(self, wrapper: OptimizerAccess, pairs: Pairs) -> None:
        """A LossScaleOptimizer's `apply` does not work on this back end."""
        _assign(wrapper, wrapper.by_place(pairs), wrapper.optimizer.stateless_apply)

    def stateless_step(
        self,
        wrapper: OptimizerAccess,
        state: list[Any],
        grads: list[Any],
        values: list[Any],
        samples: Any,
    ) -> Any:
        optimizer, averager = wrapper.optimizer, wrapper.averager
        state, values = list(map(jnp.asarray, state)), list(map(jnp.asarray, values))
        given = wrapper.by_place(list(zip(grads, wrapper.variables, strict=True)))
        given = {place: jnp.asarray(grad, values[place].dtype) for place, grad in given.items()}
        with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
            counts = keras.ops.convert_to_tensor(wrapper.step_variable), wrapper.rate_as_tensor()

        def work(own: Gradients, arrays: list[Array], step: Array, rate: Array, count: Any) -> Any:
            verdict = wrapper.fitting(averager.take(own, step, rate, count), own.keys())
            if verdict.check_replicas:
                averager.compare(arrays, rate)
            return np.bool_(bool(verdict.grads)), verdict.grads or own

        types = bridge.types_of((bridge.type_of((), bool), given))
        due, combined = bridge.in_python(work, types, given, values, *counts, samples)

        def update() -> tuple[list[Any], list[Any]]:
            with wrapper.passing_through():
                new = optimizer.stateless_apply(
                    state, list(map(combined.get, range(len(values)))), values
                )
            return list(new[0]), list(new[1])

        return bridge.either(due, update, lambda: (values, state))


def _assign(wrapper: OptimizerAccess, given: dict[int, Any], stateless: Callable[..., Any]) -> None:
    variables = (wrapper.variables, wrapper.optimizer.variables)
    values, state = ([variable.value for variable in part] for part in variables)
    results = stateless(state, list(map(given.get, range(len(values)))), values)
    for variable, value in zip(chain(*variables), chain(*results), strict=True):
        variable.assign(value)


BACKEND = _Jax()
