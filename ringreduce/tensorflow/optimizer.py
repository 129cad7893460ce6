"""Horovod's DistributedOptimizer, which takes TensorFlow's old optimizers and those of Keras."""

from dataclasses import replace
from typing import Any

import tensorflow as tf

from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.ops import Average
from ringreduce.horovod_api.options import gradient_arithmetic
from ringreduce.tensorflow.compression import Compression, array_compressor
from ringreduce.tensorflow.tape import TapeAveraging
from ringreduce.tensorflow.v1.optimizer import V1Optimizer
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.relaxed.rule import refuse_rule


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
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
    """Make a tf.compat.v1.train optimizer, or one of Keras's, apply the average over all ranks.

    `num_groups` and `groups` have no effect: all gradients travel together.

    A tf.compat.v1 optimizer gets a wrapper, which you train with. Its `minimize` and
    `apply_gradients` take `samples`, and advance a given `global_step` once for each update.
    `compute_gradients` returns averaged gradients, or with `backward_passes_per_step` this rank's
    own. `flush` and `join` take a `session`, and a `feed_dict` for what an update needs besides
    gradients; they add nothing to the graph. `register_local_var` leaves a variable to each rank,
    and divides its gradient by the number of ranks unless `scale_local_gradients` is false.

    `replicas_to_aggregate` and `max_staleness` are refused.
    """
    refuse_rule(replicas_to_aggregate, max_staleness, "TensorFlow")
    how = gradient_arithmetic(op, gradient_predivide_factor)
    how = replace(how, compression=array_compressor(compression))
    options = AveragerOptions(
        how, backward_passes_per_step, skip_nonfinite, process_set, average_aggregated_gradients
    )
    if isinstance(optimizer, V1Optimizer):
        raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        averaging = TapeAveraging(
            how, process_set, sparse_as_dense, scale_local_gradients, device_dense
        )
        return V1Optimizer(optimizer, name, options, averaging)
    from ringreduce.keras.optimizer import distribute

    return distribute(optimizer, options, sparse_as_dense, scale_local_gradients)
