"""Collectives on the back end's tensors, with the signatures of Horovod's for Keras."""

from collections.abc import Iterable
from typing import Any, NoReturn

import keras

import ringreduce as rr
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.ops import Average
from ringreduce.core.tensors.compression import Compression
from ringreduce.horovod_api.options import chosen_op
from ringreduce.keras.backends import backend
from ringreduce.keras.keras_2 import weights_of
from ringreduce.keras.optimizer import wrapper_of
from ringreduce.keras.wrapper import build, is_built, state_without, trained_by
from ringreduce.training.wrapper import spread_variables, variables_in

allgather_object = backend.in_order(rr.allgather_object)
broadcast_object = backend.in_order(rr.broadcast_object)


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Combine a value over all ranks, by default into their average. It keeps its dtype."""
    tensor = keras.ops.convert_to_tensor(value)
    result = backend.front_end.allreduce(
        tensor,
        name=name,
        op=chosen_op(op, average),
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        compression=backend.compressor_for_front_end(compression),
    )
    return keras.ops.cast(result, tensor.dtype)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Combine a value over all ranks, and return this rank's share of its rows."""
    tensor = keras.ops.convert_to_tensor(value)
    return keras.ops.cast(
        backend.front_end.reducescatter(tensor, name=name, op=chosen_op(op)), tensor.dtype
    )


def allgather(value: Any, name: str | None = None) -> Any:
    """Join all ranks' values along the first dimension."""
    return backend.front_end.allgather(keras.ops.convert_to_tensor(value), name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return `root_rank`'s value."""
    return backend.front_end.broadcast(keras.ops.convert_to_tensor(value), root_rank, name=name)


@backend.in_order
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Give the variables `root_rank`'s values, outside any compiled function."""
    group = group_of(process_set)
    with group.refusing(Kind.BROADCAST):
        flat = variables_in(variables)
    spread_variables(group, backend, flat, root_rank)


def broadcast_global_variables(root_rank: int) -> NoReturn:
    """This always raises, since Keras 3 has no global variables."""
    raise RuntimeError(
        "Keras 3 has no global variables. Use callbacks.BroadcastGlobalVariablesCallback, or "
        "broadcast_variables(model.weights, 0) and broadcast_optimizer_state(optimizer, 0, model)."
    )


def broadcast_optimizer_state(optimizer: Any, root_rank: int = 0, model: Any = None) -> None:
    """Give the optimizer `root_rank`'s step, learning rate and buffers, on the ranks that it
    averages over. With `model`, it is built where only other ranks have done so."""
    if wrapper := wrapper_of(optimizer):
        ranks, local = wrapper.averager.options.process_set, list(wrapper.local.values())
        spread_state(wrapper.optimizer, root_rank, model, ranks, local)
    else:
        spread_state(optimizer, root_rank, model, global_process_set, [])


@backend.in_order
def spread_state(
    optimizer: Any, root_rank: int, model: Any, process_set: ProcessSet, local: list[Any]
) -> None:
    group = group_of(process_set)
    # The optimizer may train only a part of the model, such as a GAN's critic.
    weights = weights_of(model)
    places = {backend.key_of(weight): place for place, weight in enumerate(weights)}
    own = [places.get(backend.key_of(variable)) for variable in trained_by(optimizer, weights)]
    everyone = gather_objects(group, own if is_built(optimizer) else None, "optimizer state")
    theirs = next((each for each in everyone if each is not None), None)
    with group.refusing(Kind.BROADCAST):
        if theirs is not None and not is_built(optimizer):
            if model is None:
                raise ValueError("only other ranks have built the optimizer. Pass the model too.")
            is_known = None not in theirs and max(theirs, default=0) < len(weights)
            trained = (
                [weights[place] for place in theirs] if is_known else model.trainable_variables
            )
            build(optimizer, trained)
    spread_variables(group, backend, state_without(optimizer, local), root_rank)
