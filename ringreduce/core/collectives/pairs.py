"""Sends a tensor from one rank to another. The other ranks take no part."""

from typing import Any

import numpy as np

from ringreduce.core.checks import whole_number
from ringreduce.core.collectives.submit import ASYNC, GROUPED, IN_PLACE, delivered
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.tensors import devices
from ringreduce.core.tensors.arrays import Array, converted, native_order, view_of
from ringreduce.core.terms import Terms


def send(
    tensor: Any, to_rank: int, *, tag: int = 0, process_set: ProcessSet = global_process_set
) -> None:
    """Return once `to_rank` has taken the tensor with a `recv` that has the same `tag`.

    So two ranks must not both send first. Calls with the same ranks and tag pair up in order, and
    both raise if their shapes or dtypes differ. The other ranks take no part. GPU tensors go
    through host memory.
    """
    group = group_of(process_set)
    submit_for_two(group, Kind.SEND, tensor, place_of_peer(group, to_rank), tag)


def recv(
    tensor: Any,
    from_rank: int | None = None,
    *,
    tag: int = 0,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Fill `tensor` from a `send` of the same shape, dtype and `tag`, and return the sender's rank.

    With no `from_rank`, any rank may be the sender.
    """
    group = group_of(process_set)
    sender = submit_for_two(group, Kind.RECV, tensor, place_of_peer(group, from_rank), tag)
    return int(group.roster.job_ranks[sender])


def place_of_peer(group: Group, rank: object) -> int:
    """Return its place in the group. For None, which means any rank, that is the group's size."""
    roster = group.roster
    others = [each for place, each in enumerate(roster.job_ranks) if place != roster.rank]
    if rank is None and others:
        return roster.size
    if rank is None or (peer := whole_number(rank, "the other rank")) not in others:
        raise ValueError(
            f"{roster.name_self()} cannot send to or receive from rank {rank}. The other ranks are "
            f"{others}."
        )
    return roster.job_ranks.index(peer)


def submit_for_two(
    group: Group, kind: Kind, tensor: Any, peer: int, tag: int, mode: int = 0, conversions: str = ""
) -> Any:
    """Return the other rank's place in the group, or a Ticket for it if the mode is ASYNC."""
    if kind is Kind.SEND and peer == group.roster.size:
        raise ValueError("a send needs the rank to send to, not None")
    terms = Terms(f"tag {whole_number(tag, 'tag')}", conversions=conversions)
    try:
        view = view_of(tensor, "the tensor", in_place=kind is Kind.RECV)
        array = _on_host(view, kind)
    except Exception:  # The other rank must not pair its call with this rank's next one.
        group.engine.submit(kind, (), GROUPED | ASYNC, None, peer, terms, group)
        raise

    def deliver(other: int) -> int:
        if kind is Kind.RECV and array is not view:
            with devices.on_gpu_of([view]):
                view[...] = devices.beside(array, view)
            if devices.is_on_gpu(view) and not devices.cuda.is_cupy(tensor):
                devices.wait_for_stream(view)
        return other

    mode |= IN_PLACE * (kind is Kind.RECV)
    outcome = group.engine.submit(kind, array, mode, None, peer, terms, group)
    return delivered(group, outcome, mode, deliver)


def _on_host(view: Array, kind: Kind) -> Array:
    if kind is Kind.RECV and devices.is_on_gpu(view):
        return np.empty(view.shape, view.dtype)
    with devices.on_gpu_of([view]):
        return converted(devices.to_host(view), native_order(view.dtype))
