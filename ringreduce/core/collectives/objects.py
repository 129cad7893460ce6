"""Collectives on any Python objects, which travel pickled."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from ringreduce.core.collectives.submit import JOINABLE, delivered, place_of_root, submit
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.terms import Terms

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError)


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return `root_rank`'s object: itself there, and a copy elsewhere, where `obj` is ignored."""
    return spread_object(group_of(process_set), lambda: obj, root_rank, "broadcast_object", name)


def allgather_object(
    obj: Any, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return a list with a copy of each rank's object, in rank order."""
    return list(gather_objects(group_of(process_set), obj, "allgather_object", name))


def spread_object(
    group: Group, make: Callable[[], Any], root_rank: int, purpose: str, name: str | None = None
) -> Any:
    """Only the root calls `make`; if that raises, so do the other ranks."""
    with group.refusing(Kind.ALLGATHER, name):
        is_root = group.roster.rank == place_of_root(group, root_rank)
        obj = make() if is_root else None
        pickled = _pickled(obj) if is_root else b""
    # This is an allgather because the other ranks do not know the size.
    received = _gather_bytes(group, pickled, 0, name, f"{purpose} from root_rank={root_rank}")
    return obj if is_root else pickle.loads(received)


def gather_objects(
    group: Group, obj: Any, purpose: str, name: str | None = None, mode: int = 0
) -> Any:
    """Return each rank's object in a list or, if the mode is ASYNC, a Ticket for that list."""
    with group.refusing(Kind.ALLGATHER, name):
        pickled = _pickled(obj)
    return delivered(group, _gather_bytes(group, pickled, mode, name, purpose), mode, _unpickled)


def _unpickled(received: Array) -> list[Any]:
    stream, objects = io.BytesIO(received.data), []
    while stream.tell() < len(received):
        objects.append(pickle.load(stream))
    return objects


def gather_from_active(
    group: Group, obj: Any, purpose: str, name: str | None = None
) -> dict[int, Any]:
    """Return the objects by rank, leaving out the ranks that have called `join`."""
    return dict(gather_objects(group, (group.roster.rank, obj), purpose, name, JOINABLE))


def _pickled(obj: Any) -> bytes:
    try:
        try:
            return pickle.dumps(obj, protocol=5)
        except _UNPICKLABLE:
            import cloudpickle

            # It takes lambdas and local classes too, as Horovod's scripts expect.
            return bytes(cloudpickle.dumps(obj, protocol=5))
    except _UNPICKLABLE as error:
        raise TypeError(
            f"the object cannot be pickled ({error}). Send plain data, or define its functions "
            "and classes at the top level of a module."
        ) from error


def _gather_bytes(group: Group, data: bytes, mode: int, name: str | None, purpose: str) -> Any:
    array = np.frombuffer(data, np.uint8)
    return submit(group, Kind.ALLGATHER, array, mode, name, terms=Terms(purpose))
