"""Turns one round's operations into *steps*, the calls that queue its kernels and transfers.

Making the steps allocates memory but changes nothing else, so it is safe to interrupt.
"""

import math
from functools import partial
from itertools import accumulate

import numpy as np

from ringreduce._native import Ticket
from ringreduce.core.groups.calls import UNEVEN, Kind
from ringreduce.core.tensors import cuda
from ringreduce.core.tensors.cuda import Step, Stream
from ringreduce.gpu.flight import Lane, Launch
from ringreduce.gpu.forms import itemsize
from ringreduce.gpu.plans import SCRATCH, RoundPlan, plan_for
from ringreduce.gpu.routes.communicator import Blocks, Communicator
from ringreduce.gpu.work import Work, addresses

_MOST_KEPT = 1024


def add_transfers(steps: list[Step], launch: Launch, works: list[Work]) -> cuda.GpuArray:
    """The launch's stream must be current. Keep what this returns until the steps have run."""
    lane, stream = launch.lane, launch.stream
    forms, slots, scratch = [], [0, 0], None
    for place, work in enumerate(works):
        if work.form.kind in UNEVEN:
            assert lane.communicator
            steps += _exchange(work, launch.tickets[place], lane.communicator, stream)
        else:
            forms.append(work.form)
            slots += work.sources + work.targets

    plan = plan_for(tuple(forms), lane.group.roster.rank, lane.group.roster.size)
    if plan.scratch_size:
        scratch = cuda.empty((plan.scratch_size,), np.uint8)
        slots[SCRATCH] = scratch.data.ptr
    # Allocators hand out the same addresses in each training step, so most rounds are repeats.
    key = plan, stream.ptr, *slots
    if not (known := lane.known_steps.get(key)):
        if len(lane.known_steps) >= _MOST_KEPT:
            lane.known_steps.clear()
        known = lane.known_steps[key] = _batches(plan, slots, lane, stream)
    steps += known[0]
    return scratch


def _batches(
    plan: RoundPlan, slots: list[int], lane: Lane, stream: Stream
) -> tuple[list[Step], cuda.GpuArray]:
    """Return the steps, and the table that their kernels read."""
    communicator, table = lane.communicator, plan.table.uploaded(slots)
    assert communicator
    steps, conversions = [], iter(plan.table.conversions)
    for kind, op, root, dtype, length, *places in plan.batches:
        send, receive = (slots[slot] + offset for slot, offset in places)
        steps += next(conversions).steps(table)
        if kind is Kind.ALLREDUCE:
            steps += communicator.allreduce(send, receive, length, dtype, op, stream)
        elif kind is Kind.REDUCESCATTER:
            steps += communicator.reducescatter(send, receive, length, dtype, op, stream)
        else:
            steps += communicator.broadcast(send, receive, length, root, stream)
        steps += next(conversions).steps(table)
    return steps, table


def _exchange(work: Work, ticket: Ticket, communicator: Communicator, stream: Stream) -> list[Step]:
    """An allgather or an alltoall gets its results here, since their rows were not known before."""
    items, offsets = work.form.items, ticket.row_offsets
    row_sizes = [math.prod(item.shape[1:]) * itemsize(item.sent) for item in items]
    if work.inputs:
        pairs = zip(work.inputs, offsets, strict=True)
        results = [cuda.empty((rows[-1], *array.shape[1:]), array.dtype) for array, rows in pairs]
    else:  # This rank has joined, but must still receive what the others send.
        sizes = [rows[-1] * size for rows, size in zip(offsets, row_sizes, strict=True)]
        results = [cuda.empty((size,), np.uint8) for size in sizes]
    received = [
        Blocks(target, [row * size for row in rows])
        for target, rows, size in zip(addresses(results), offsets, row_sizes, strict=True)
    ]
    if work.form.kind is Kind.ALLGATHER:
        steps = communicator.allgather(list(zip(work.sources, received, strict=True)), stream)
    else:
        sent = [row * row_sizes[0] for row in accumulate(work.splits, initial=0)]
        steps = communicator.alltoall(Blocks(work.sources[0], sent), received[0], stream)
    return [partial(setattr, work, "results", results), *steps]
