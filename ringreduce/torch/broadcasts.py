"""Brings every rank's model and optimizer in line with one rank's."""

import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from ringreduce.core.calls import Kind
from ringreduce.core.group import Group
from ringreduce.core.objects import spread_object
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.submit import IN_PLACE, submit_by_device
from ringreduce.torch import bridge
from ringreduce.torch.operations import eager
from ringreduce.training.broadcasts import check_has_state


@eager
def broadcast_parameters(
    params: Any, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrite each rank's tensors with `root_rank`'s.

    `params` is `model.state_dict()`, or any dict, or tensors or (name, tensor) pairs.
    """
    if isinstance(params, Mapping):  # a module's extra state is a copy, which it would not see
        params = {k: v for k, v in params.items() if not str(k).endswith("_extra_state")}
    spread_tensors(group_of(process_set), params, root_rank)


def spread_tensors(group: Group, params: Any, root_rank: int) -> None:
    with group.refusing(Kind.BROADCAST):
        named = _named(params)
        tensors = [bridge.checked(each, f"parameter {name!r}", True) for name, each in named]
        detail = f"checksum of their names: {zlib.crc32(ascii([n for n, _ in named]).encode()):08x}"
        arrays = list(map(bridge.array_of, tensors))
    with bridge.stream_of(tensors):
        submit_by_device(group, Kind.BROADCAST, arrays, IN_PLACE, root_rank, detail)


def _named(params: Any) -> list[tuple[str, object]]:
    if isinstance(params, Mapping):
        return sorted(((str(key), value) for key, value in params.items()), key=lambda p: p[0])
    if isinstance(params, Tensor | torch.nn.Module) or not isinstance(params, Iterable):
        raise ValueError(
            f"invalid params of type {type(params).__name__}. Pass model.state_dict()."
        )
    return [p if isinstance(p, tuple) else (str(index), p) for index, p in enumerate(params)]


@eager
def broadcast_optimizer_state(
    optimizer: Any,
    root_rank: int = 0,
    model: torch.nn.Module | None = None,
    *,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Load `root_rank`'s optimizer state on every rank: the global step, options and buffers.

    `model` is not needed, since no step is taken to create the buffers.
    """
    group = group_of(process_set)
    with group.refusing(Kind.ALLGATHER):
        check_has_state(optimizer)
    optimizer.load_state_dict(spread_state(group, optimizer.state_dict, root_rank))


def spread_state(group: Group, make: Callable[[], Any], root_rank: int) -> Any:
    """The root's state. Its tensors travel apart: pickled, they would land on the root's GPU."""
    tensors: list[Tensor] = []

    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: object) -> object:
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                return None
            tensors.append(value)
            # A fused optimizer needs its buffers laid out as the parameters are.
            return value.shape, value.dtype, value.is_cuda, bridge.memory_order(value)

    class Reader(pickle.Unpickler):
        def persistent_load(self, description: Any) -> Tensor:
            shape, dtype, is_cuda, order = description
            device = "cuda" if is_cuda else "cpu"
            tensors.append(torch.empty_permuted(shape, order, dtype=dtype, device=device))
            return tensors[-1]

    made = []

    def outline() -> bytes:
        made.append(make())
        Writer(file := io.BytesIO()).dump(made[0])
        return file.getvalue()

    pickled = spread_object(group, outline, root_rank, "state")
    state = made[0] if made else Reader(io.BytesIO(pickled)).load()
    spread_tensors(group, tensors, root_rank)
    return state
