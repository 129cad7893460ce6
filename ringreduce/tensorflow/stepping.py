"""One pass of a wrapped optimizer, whose gradients cross into Python in one call."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.tensors.arrays import Array
from ringreduce.tensorflow import bridge, errors, graph, tape
from ringreduce.training.gradients.rows import Rows, dense
from ringreduce.training.variables import Gradients, Verdict
from ringreduce.training.wrapper import Pairs, Wrapper

_LARGEST_PACKED = 1 << 14  # elements


def step(wrapper: Wrapper, pairs: Pairs, samples: Any) -> None:
    """Take one pass, eagerly or in a tf.function. A session's graph uses `Site` instead."""
    given = placed(wrapper, pairs)
    if tf.executing_eagerly():
        with errors.as_horovods():
            count = samples.numpy() if tf.is_tensor(samples) else samples
            wrapper.step(given, count, _taken_from_tape(wrapper, given))
        return
    crossing = Crossing(wrapper, given)
    # Avoid a tf.cond where possible, since it costs several operations for each variable.
    always = wrapper.averager.always_updates(samples) and len(given) == len(wrapper.variables)

    def settle(verdict: Verdict) -> Verdict:
        if always or verdict.grads.keys() == given.keys():
            wrapper.compare(wrapper.fitting(verdict, given.keys()))
            return verdict
        # The traced update cannot take a gradient that only other ranks have.
        with bridge.eagerly():
            wrapper.act(verdict)
        return Verdict({})

    global_step = None if wrapper.step_variable is None else bridge.plain(wrapper.step_variable)
    due, _, *results = crossing.send(global_step, samples, settle)
    if always:
        with tf.control_dependencies([due]):
            wrapper.apply(crossing.pairs(results))
    else:
        when(due, lambda: wrapper.apply(crossing.pairs(results)))


def placed(wrapper: Wrapper, pairs: Pairs) -> dict[int, Any]:
    for _, variable in pairs if tape.local else ():
        if tape.local.pop(bridge.key_of(variable), None) is not None:
            wrapper.make_local(variable)
    return wrapper.by_place(pairs)


def when(condition: tf.Tensor, action: Callable[[], Any]) -> tf.Tensor:
    def act() -> tf.Tensor:
        effects = [each for each in tf.nest.flatten(action()) if each is not None]
        with tf.control_dependencies(effects):
            return tf.constant(True)

    return tf.cond(condition, act, lambda: tf.constant(False))


def _taken_from_tape(wrapper: Wrapper, given: dict[int, Any]) -> set[int]:
    keys = {place: bridge.key_of(wrapper.variables[place]) for place in given if tape.averaged}
    return {place for place, key in keys.items() if tape.averaged.pop(key, None) is not None}


class Crossing:
    """A graph's gradients as a flat list of tensors, on their way to Python and back."""

    def __init__(self, wrapper: Wrapper, given: dict[int, Any]) -> None:
        self._wrapper = wrapper
        self._variables = {place: wrapper.variables[place] for place in given}
        self._sparse = {p for p, grad in given.items() if isinstance(grad, tf.IndexedSlices)}
        self._tensors: list[tf.Tensor] = []
        self._packed = _small_ones(given, self._variables)
        self._others = {p: v for p, v in self._variables.items() if p not in self._packed}
        if self._packed:
            self._tensors.append(tf.concat([tf.reshape(given[p], [-1]) for p in self._packed], 0))
        for place in self._others:
            grad = given[place]
            if place in self._sparse:
                self._tensors.append(tf.cast(grad.indices, tf.int64))
            dtype = tf.as_dtype(self._variables[place].dtype).base_dtype
            self._tensors.append(tf.cast(grad.values if place in self._sparse else grad, dtype))
        self._dtypes = [tensor.dtype for tensor in self._tensors]

    def send(
        self, global_step: Any, samples: Any, settle: Callable[[Verdict], Verdict]
    ) -> list[tf.Tensor]:
        """Return whether to update, whether to compare the replicas, and the gradients."""
        facts = [global_step, self._wrapper.rate_as_tensor(), samples]
        wanted = [each is not None for each in facts]

        def work(arrays: list[Array]) -> list[Array]:
            flat = iter(arrays)
            step, rate, count = (next(flat) if use else None for use in wanted)
            averaged = _taken_from_tape(self._wrapper, self._variables)
            grads = self._gradients(flat)
            verdict = self._wrapper.averager.take(grads, step, rate, count, averaged)
            return self.flattened(settle(verdict))

        specs = [tf.TensorSpec([], tf.bool)] * 2 + [tf.TensorSpec(None, d) for d in self._dtypes]
        known = [tf.convert_to_tensor(each) for each in facts if each is not None]
        inputs, self._tensors = [*known, *self._tensors], []
        return graph.run(work, inputs, specs, ordered=True)

    def flattened(self, verdict: Verdict) -> list[Array]:
        flat = [np.array(bool(verdict.grads)), np.array(verdict.check_replicas)]
        if not verdict.grads:
            return flat + [np.empty(0, dtype.as_numpy_dtype) for dtype in self._dtypes]
        if self._packed:
            flat.append(np.concatenate([dense(verdict.grads[p]).ravel() for p in self._packed]))
        for place in self._others:
            if place in self._sparse:
                rows = Rows.of(verdict.grads[place])
                flat += [rows.indices, rows.values]
            else:
                flat.append(dense(verdict.grads[place]))
        return flat

    def pairs(self, results: Sequence[tf.Tensor]) -> Pairs:
        """Pair results with variables. Use it only if an update is due, or they are empty."""
        flat, grads = iter(results), {}
        if self._packed:
            sizes = [piece.stop - piece.start for piece, _ in self._packed.values()]
            parts = zip(self._packed.items(), tf.split(next(flat), sizes), strict=True)
            grads = {place: tf.reshape(part, shape) for (place, (_, shape)), part in parts}
        for place, variable in self._others.items():
            shape = list(variable.shape)
            if place in self._sparse:
                indices = tf.ensure_shape(next(flat), [None])
                values = tf.ensure_shape(next(flat), [None, *shape[1:]])
                grads[place] = tf.IndexedSlices(values, indices, tf.constant(shape, tf.int64))
            else:
                grads[place] = tf.ensure_shape(next(flat), shape)
        return [(grads[place], variable) for place, variable in self._variables.items()]

    def _gradients(self, flat: Iterator[Array]) -> Gradients:
        pack: Any = next(flat) if self._packed else None
        return {p: pack[piece].reshape(shape) for p, (piece, shape) in self._packed.items()} | {
            place: bridge.rows_of(next(flat), next(flat), v)
            if place in self._sparse
            else next(flat)
            for place, v in self._others.items()
        }


def _small_ones(
    given: dict[int, Any], variables: dict[int, Any]
) -> dict[int, tuple[slice, tuple[int, ...]]]:
    """Choose the gradients that cross as one tensor, since each tensor costs more than its copy."""
    found, first = {}, 0
    for place, grad in given.items():
        shape = tuple(variables[place].shape)
        is_plain = isinstance(grad, tf.Tensor) and grad.shape.is_fully_defined()
        fits = is_plain and grad.dtype == tf.float32 == variables[place].dtype
        if fits and tuple(grad.shape) == shape and math.prod(shape) <= _LARGEST_PACKED:
            found[place] = slice(first, first := first + math.prod(shape)), shape
    return found if len(found) > 1 else {}
