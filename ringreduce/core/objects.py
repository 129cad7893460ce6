"""Collectives on any Python objects, which travel pickled."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from ringreduce._native import Kind
from ringreduce.core.collectives import checked_root
from ringreduce.core.group import Group
from ringreduce.core.world import world


def broadcast_object(obj: Any, root_rank: int = 0, *, name: str | None = None) -> Any:
    """Return `root_rank`'s object: itself there, and a copy elsewhere, where `obj` is ignored."""
    return spread_object(world(), lambda: obj, root_rank, name, "broadcast_object")


def allgather_object(obj: Any, *, name: str | None = None) -> list[Any]:
    """Return a list with a copy of each rank's object, in rank order."""
    return gather_objects(world(), obj, name, "allgather_object")


def spread_object(
    group: Group, make: Callable[[], Any], root_rank: int, name: str | None, purpose: str
) -> Any:
    """Only the root calls `make`; if that raises, so do the other ranks."""
    with group.refusing(Kind.ALLGATHER, name):
        root = checked_root(group, root_rank)
        is_root = group.roster.rank == root
        obj = make() if is_root else None
        pickled = _pickled(obj) if is_root else b""
    # An allgather, because the other ranks do not know the size.
    received = _gather_bytes(group, pickled, name, f"{purpose} from root_rank={root}")
    return obj if is_root else pickle.loads(received)


def gather_objects(group: Group, obj: Any, name: str | None, purpose: str) -> list[Any]:
    with group.refusing(Kind.ALLGATHER, name):
        pickled = _pickled(obj)
    stream = io.BytesIO(_gather_bytes(group, pickled, name, purpose))
    return [pickle.load(stream) for _ in range(group.roster.size)]


def _pickled(obj: Any) -> bytes:
    try:
        return pickle.dumps(obj, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"the object cannot be pickled ({error}). Send plain data, or define its functions "
            "and classes at the top level of a module."
        ) from error


def _gather_bytes(group: Group, data: bytes, name: str | None, purpose: str) -> memoryview:
    outcome = group.engine.allgather(np.frombuffer(data, np.uint8), name, False, purpose)
    return memoryview(group.finish(outcome, name))
