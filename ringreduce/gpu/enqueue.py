"""Queues the kernels and transfers of one round's operations on the NCCL thread's stream."""

import math
from itertools import accumulate

import numpy as np

from ringreduce._native import Ticket
from ringreduce.core.groups.calls import UNEVEN, Kind
from ringreduce.core.roster import Roster
from ringreduce.core.tensors import cuda
from ringreduce.gpu.communicator import Blocks, Communicator
from ringreduce.gpu.forms import itemsize
from ringreduce.gpu.plans import SCRATCH, plan_for
from ringreduce.gpu.work import Work, addresses

_ALIGNMENT = 256


def allocate_results(work: Work, ticket: Ticket) -> None:
    """Allocate an allgather's or alltoall's results, whose rows are known only after matching."""
    shapes = [
        (offsets[-1], *item.shape[1:])
        for item, offsets in zip(work.form.items, ticket.row_offsets, strict=True)
    ]
    if work.stream is None:  # This rank has joined, but must still receive what the others send.
        sizes = [
            math.prod(s) * itemsize(i.sent) for s, i in zip(shapes, work.form.items, strict=True)
        ]
        work.results = [cuda.empty((size,), np.uint8) for size in sizes]
    else:
        with work.stream:
            work.results = [
                cuda.empty(s, a.dtype) for s, a in zip(shapes, work.inputs, strict=True)
            ]
        # Work queued there since the call may still be using that memory.
        work.ready = cuda.record(work.stream)
    work.targets = addresses(work.results)


def enqueue(
    works: list[Work],
    tickets: list[Ticket],
    communicator: Communicator,
    roster: Roster,
    stream: cuda.Stream,
    held: list[object],
) -> None:
    """`stream` must be current. What must stay alive until it has finished is added to `held`."""
    if fusible := [work for work in works if work.form.kind not in UNEVEN]:
        _enqueue_batches(fusible, communicator, roster, stream, held)
    for work, ticket in zip(works, tickets, strict=True):
        if work.form.kind in UNEVEN:
            _enqueue_exchange(work, ticket, communicator)


def _enqueue_batches(
    works: list[Work],
    communicator: Communicator,
    roster: Roster,
    stream: cuda.Stream,
    held: list[object],
) -> None:
    plan = plan_for(tuple(work.form for work in works), roster.rank, roster.size)
    slots = [0, 0]
    for work in works:
        slots += work.sources
        slots += work.targets
    table_address = 0
    if plan.table.size:
        table_room = plan.table.size + -plan.table.size % _ALIGNMENT
        memory = cuda.empty((table_room + plan.scratch_size,), np.uint8)
        table_address = memory.data.ptr
        slots[SCRATCH] = table_address + table_room
        table = plan.table.filled_in(slots)
        held += memory, table
        cuda.copy(table_address, table.ctypes.data, plan.table.size, stream)

    conversions = iter(plan.table.conversions)
    for kind, op, root, dtype, length, *places in plan.batches:
        send, receive = (slots[slot] + offset for slot, offset in places)
        next(conversions).launch(table_address)
        if kind is Kind.ALLREDUCE:
            communicator.allreduce(send, receive, length, dtype, op)
        elif kind is Kind.REDUCESCATTER:
            communicator.reducescatter(send, receive, length, dtype, op)
        else:
            communicator.broadcast(send, receive, length, root)
        next(conversions).launch(table_address)


def _enqueue_exchange(work: Work, ticket: Ticket, communicator: Communicator) -> None:
    row_sizes = [math.prod(item.shape[1:]) * itemsize(item.sent) for item in work.form.items]
    received = [
        Blocks(target, [row * row_size for row in rows])
        for target, rows, row_size in zip(work.targets, ticket.row_offsets, row_sizes, strict=True)
    ]
    if work.form.kind is Kind.ALLGATHER:
        communicator.allgather(list(zip(work.sources, received, strict=True)))
    else:
        offsets = [row * row_sizes[0] for row in accumulate(work.splits, initial=0)]
        communicator.alltoall(Blocks(work.sources[0], offsets), received[0])
