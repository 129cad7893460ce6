"""The gradient tape that averages, and what it tells the optimizers about its gradients."""

import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.ops import Average
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import Terms
from ringreduce.horovod_api.options import gradient_arithmetic, weights_in
from ringreduce.tensorflow import bridge, graph, operations
from ringreduce.tensorflow.collectives import placed_on
from ringreduce.tensorflow.compression import Compression, array_compressor
from ringreduce.tensorflow.graph import unconverted
from ringreduce.tensorflow.operations import GraphCall

# These variables' gradients have been averaged since an optimizer last took them.
averaged: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
# These variables were local to the last tape that saw them. Both maps are by `bridge.key_of`.
local: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class TapeAveraging:
    how: Arithmetic
    process_set: ProcessSet
    sparse_as_dense: bool
    scale_local: bool
    device: str

    def densified(self, grad: Any) -> Any:
        return bridge.densified(grad) if self.sparse_as_dense else grad

    def of(
        self, grads: Sequence[Any], sources: Sequence[Any], local_keys: Iterable[int]
    ) -> list[Any]:
        if self.process_set.included() is False:  # As in Horovod, such a rank trains alone.
            return list(grads)
        variables = {id(v): v for v in map(bridge.plain, sources) if isinstance(v, tf.Variable)}
        own = set(local_keys)
        for key in variables.keys() - own if local else ():
            local.pop(key, None)
        local.update({key: variables[key] for key in own & variables.keys()})
        results = list(map(self.densified, grads))
        shared = [i for i, source in enumerate(sources) if bridge.key_of(source) not in own]
        sent = [index for index in shared if results[index] is not None]
        missing = zlib.crc32(bytes(results[index] is None for index in shared))
        purpose = "gradients" + f", some None (checksum {missing:08x})" * (len(sent) < len(shared))
        call = GraphCall(
            self.process_set, terms=Terms(purpose), when_run=lambda: averaged.update(variables)
        )
        sparse = [index for index in sent if isinstance(results[index], tf.IndexedSlices)]
        # The two scales cancel, and IndexedSlices, which are never narrowed, take none.
        parts = [(sorted({*sent} - {*sparse}), self.how), (sparse, Arithmetic(self.how.op))]
        for indices, how in parts:
            with placed_on(self.device):
                combined = operations.allreduce(call, [results[index] for index in indices], how)
            for index, result in zip(indices, combined, strict=True):
                results[index] = result
        for index in set(range(len(results))) - set(shared) if self.scale_local else ():
            results[index] = _divided(results[index], graph.about_job(self.process_set.size))
        return results


def _divided(grad: Any, divisor: Any) -> Any:
    if isinstance(grad, tf.IndexedSlices):
        return tf.IndexedSlices(_divided(grad.values, divisor), grad.indices, grad.dense_shape)
    return None if grad is None else grad / tf.cast(divisor, grad.dtype)


class DistributedGradientTape:
    """Wraps a tf.GradientTape, so that `gradient` gives the average over all ranks.

    `num_groups` and `groups` have no effect: all gradients travel together.

    A `DistributedOptimizer` that gets those gradients does not average them again, and leaves the
    same sources to each rank. Only an optimizer counts steps, weights by samples and checks
    replicas.
    """

    def __init__(
        self,
        gradtape: tf.GradientTape,
        device_dense: str = "",
        device_sparse: str = "",
        compression: Any = Compression.none,
        sparse_as_dense: bool = False,
        op: int = Average,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        groups: object = None,
        process_set: ProcessSet = global_process_set,
        scale_local_gradients: bool = True,
    ) -> None:
        if not isinstance(gradtape, tf.GradientTape):
            raise TypeError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}")
        how = gradient_arithmetic(op, gradient_predivide_factor)
        how = replace(how, compression=array_compressor(compression))
        self._wrapped = gradtape
        self._local: dict[int, Any] = {}
        self._averaging = TapeAveraging(
            how, process_set, sparse_as_dense, scale_local_gradients, device_dense
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapped"), name)

    def __enter__(self) -> "DistributedGradientTape":
        self._wrapped.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._wrapped.__exit__(*error)

    def register_local_source(self, source: Any) -> None:
        """Each rank has its own `source`, so its gradient is not averaged."""
        self._local[bridge.key_of(source)] = source

    @unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        *,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """As the wrapped tape's. The same gradients must be None on every rank."""
        flat = tf.nest.flatten(sources)
        grads = self._wrapped.gradient(target, flat, output_gradients, unconnected_gradients)
        return tf.nest.pack_sequence_as(sources, self._averaging.of(grads, flat, self._local))

    @unconverted
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Sequence[Any],
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Pairs of a source and its gradient: the local ones, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        return (
            [pair for pair in pairs if bridge.key_of(pair[0]) in self._local],
            [pair for pair in pairs if bridge.key_of(pair[0]) not in self._local],
        )


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> DistributedGradientTape:
    """A DistributedGradientTape for which the weights of `local_layers` are local sources."""
    how = (compression, sparse_as_dense, op, gradient_predivide_factor, num_groups, groups)
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, *how, process_set, scale_local_gradients
    )
    for variable in weights_in(local_layers):
        tape.register_local_source(variable)
    return tape
