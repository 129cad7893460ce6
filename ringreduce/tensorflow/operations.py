"""The collectives on lists of tensors, with the gradients that Horovod defines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from ringreduce.core.collectives.submit import JOINABLE, check_has_rows, submit_by_device
from ringreduce.core.collectives.transfers import exchange
from ringreduce.core.groups.calls import Kind, rows_of
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.ops import Average, Sum
from ringreduce.core.tensors.arrays import Array, working_dtype
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.horovod_api.truncation import Truncation, makes_fractions
from ringreduce.tensorflow import bridge, errors, graph
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.wrapper import values_of_root

Tensors = list[tf.Tensor]


@dataclass(frozen=True)
class GraphCall:
    process_set: ProcessSet
    name: str | None = None
    ignore_name_scope: bool = False
    terms: Terms = NO_TERMS
    mode: int = 0
    when_run: Callable[[], object] = lambda: None

    @contextmanager
    def checking(self, kind: Kind) -> Iterator[None]:
        """Tell the other ranks if a check of arguments fails, unless a graph is being built."""
        if not tf.executing_eagerly():
            yield
            return
        with errors.as_horovods(), group_of(self.process_set).refusing(kind, self.name):
            yield

    def reduce(self, kind: Kind, tensors: Sequence[Any], how: Arithmetic) -> Tensors:
        with self.checking(kind):
            given, how = list(map(_dense, tensors)), how.checked()
            specs = list(map(_like, given))
            if kind is Kind.REDUCESCATTER:
                check_has_rows(kind, [tuple(t.shape) for t in given if t.shape.rank is not None])
                specs = [_with_rows(each, self._share(each)) for each in given]

        def backward(call: GraphCall, grads: Tensors, _: Tensors) -> Tensors:
            if kind is Kind.ALLREDUCE:
                return call.reduce(kind, grads, how)
            size = graph.about_job(self.process_set.size) if how.op is Sum else 1
            factor = how.prescale * how.postscale * tf.cast(size, tf.float64)
            return call.allgather([grad * tf.cast(factor, grad.dtype) for grad in grads])

        return self._run(kind, lambda c, a: c._reduced(kind, a, how), given, specs, backward)

    def allgather(self, tensors: Sequence[Any]) -> Tensors:
        with self.checking(Kind.ALLGATHER):
            given = list(map(_dense, tensors))

        def backward(call: GraphCall, grads: Tensors, _: Tensors) -> Tensors:
            shapes = list(map(tf.shape, given))
            rows = tf.stack([tf.concat([shape, [1]], 0)[0] for shape in shapes])
            (everyone,) = call.allgather([rows[None]])
            starts = tf.reduce_sum(everyone[: graph.about_job(self.process_set.rank)], 0)
            means = call.reduce(Kind.ALLREDUCE, grads, Arithmetic(Average))
            return [
                tf.reshape(mean[starts[index] : starts[index] + rows[index]], shapes[index])
                for index, mean in enumerate(means)
            ]

        specs = [_with_rows(each, None) for each in given]
        return self._run(
            Kind.ALLGATHER, lambda c, a: c._submit(Kind.ALLGATHER, a), given, specs, backward
        )

    def broadcast(self, tensors: Sequence[Any], root_rank: int) -> Tensors:
        with self.checking(Kind.BROADCAST):
            given = list(map(_dense, tensors))

        def backward(call: GraphCall, grads: Tensors, _: Tensors) -> Tensors:
            means = call.reduce(Kind.ALLREDUCE, grads, Arithmetic(Average))
            # With zeros_like, a session would drop the allreduce.
            is_root = graph.about_job(lambda: global_process_set.rank() == root_rank)
            return [mean * tf.cast(is_root, mean.dtype) for mean in means]

        def work(call: GraphCall, arrays: list[Array]) -> list[Array]:
            return call._submit(Kind.BROADCAST, arrays, root_rank)

        return self._run(Kind.BROADCAST, work, given, list(map(_like, given)), backward)

    def values_of_root(self, variables: Sequence[Any], root_rank: int) -> Tensors:
        """Unlike a tensor, a variable has a name, and may be able to take another shape."""

        def work(call: GraphCall, arrays: list[Array]) -> list[Array]:
            group = group_of(call.process_set)
            values = values_of_root(group, variables, arrays, root_rank, call.name)
            restart_schedules()
            return values

        with self.checking(Kind.BROADCAST):
            given = [tf.stop_gradient(_dense(variable)) for variable in variables]
        specs = list(map(_like, variables))
        return self._run(Kind.BROADCAST, work, given, specs, lambda _, grads, __: grads)

    def alltoall(self, tensor: Any, splits: Any) -> Tensors:
        """Return the rows received, and how many came from each rank."""
        with self.checking(Kind.ALLTOALL):
            given = list(map(_dense, [tensor] if splits is None else [tensor, splits]))

        def work(call: GraphCall, arrays: list[Array]) -> list[Array]:
            group, rows = group_of(call.process_set), None if splits is None else arrays[1]
            received, counts = exchange(group, arrays[0], rows, 0, call.name, with_splits=True)
            return [received, counts.astype(np.int32)]

        def backward(call: GraphCall, grads: Tensors, results: Tensors) -> Tensors:
            return [call.alltoall(grads[0], results[1])[0], None][: len(given)]

        size = None if graph.can_change() else self.process_set.size()
        specs = [_with_rows(given[0], None), tf.TensorSpec([size], tf.int32)]
        return self._run(Kind.ALLTOALL, work, given, specs, backward)

    def _share(self, tensor: tf.Tensor) -> int | None:
        rank, rows = self.process_set.rank(), tensor.shape[0] if tensor.shape.rank else None
        if rank is None or rows is None or graph.can_change():
            return None
        return rows_of(rank, self.process_set.size() or 1, rows)

    def _run(
        self,
        kind: Kind,
        work: Callable[["GraphCall", list[Array]], list[Array]],
        given: Tensors,
        specs: list[tf.TensorSpec],
        backward: Callable[["GraphCall", Tensors, Tensors], Tensors],
    ) -> Tensors:
        if not given:
            return []
        name = graph.pairing_name(
            kind.name.lower(), self.name, self.ignore_name_scope, self.process_set.process_set_id
        )

        def named_work(arrays: list[Array]) -> list[Array]:
            iterations = "".join(f" [{counter}]" for counter in arrays[len(given) :])
            return work(replace(self, name=name and name + iterations), arrays[: len(given)])

        def forward(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., Tensors]]:
            results = graph.run(named_work, [*inputs, *graph.loop_counters()], specs, ordered=False)

            def gradient(*grads: Any) -> Tensors:
                known = [
                    tf.zeros_like(result) if grad is None else _dense(grad)
                    for grad, result in zip(grads, results, strict=True)
                ]
                return backward(
                    GraphCall(self.process_set, name and f"{name}/gradient", True), known, results
                )

            return results, gradient

        return list(tf.custom_gradient(forward)(*given))

    def _submit(
        self, kind: Kind, arrays: list[Array], argument: Any = None, terms: Terms = NO_TERMS
    ) -> list[Array]:
        terms = self.terms.plus(terms)
        group = group_of(self.process_set)
        results = submit_by_device(group, kind, arrays, self.mode, argument, terms, self.name)
        self.when_run()
        return results

    def _reduced(self, kind: Kind, arrays: list[Array], how: Arithmetic) -> list[Array]:
        if not (makes_fractions(how) and any(array.dtype.kind in "iu" for array in arrays)):
            return self._submit(kind, arrays, how.simplest)
        truncation = Truncation(arrays, how, _scaled)
        return truncation.restored(self._submit(kind, truncation.sent, how.op, truncation.terms))


def _dense(tensor: Any) -> tf.Tensor:
    return tf.convert_to_tensor(bridge.plain(tensor))


def _like(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype.base_dtype)


def _with_rows(tensor: tf.Tensor, rows: int | None) -> tf.TensorSpec:
    return tf.TensorSpec(
        tf.TensorShape([rows]).concatenate(tensor.shape[1:]), tensor.dtype.base_dtype
    )


def _scaled(array: Array, factor: float, dtype: np.dtype[Any]) -> Array:
    if factor != 1:
        wide = np.float64 if array.dtype.kind in "iu" else working_dtype(array.dtype)
        array = array.astype(wide, copy=False) * factor
    return array.astype(dtype, copy=False)


def allreduce(call: GraphCall, tensors: Sequence[Any], how: Arithmetic) -> list[Any]:
    """Reduce tensors and IndexedSlices. The latter are gathered, and stay sparse."""
    sparse = {i: each for i, each in enumerate(tensors) if isinstance(each, tf.IndexedSlices)}
    with call.checking(Kind.ALLREDUCE):
        if sparse and (how.op not in (Sum, Average) or how.scales):
            raise NotImplementedError(
                "IndexedSlices take only Sum and Average, with no prescale_factor or "
                "postscale_factor. Make them dense with tf.convert_to_tensor."
            )
    others = [each for index, each in enumerate(tensors) if index not in sparse]
    reduced = iter(call.reduce(Kind.ALLREDUCE, others, how))
    parts = iter(
        replace(call, mode=JOINABLE).allgather(
            [t for each in sparse.values() for t in (each.values, each.indices)]
        )
    )

    def gathered(own: tf.IndexedSlices) -> tf.IndexedSlices:
        values, indices = next(parts), next(parts)
        if how.op is Average:
            values /= tf.cast(graph.about_job(call.process_set.size), values.dtype)
        return tf.IndexedSlices(values, indices, own.dense_shape)

    return [gathered(each) if i in sparse else next(reduced) for i, each in enumerate(tensors)]
