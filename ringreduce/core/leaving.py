"""How a rank leaves its groups."""

from ringreduce.core import mpi
from ringreduce.core.calls import Kind
from ringreduce.core.errors import RingReduceError
from ringreduce.core.group import Group
from ringreduce.core.submit import ASYNC, signal


def leave(groups: list[Group]) -> None:
    tickets = [signal(group, Kind.SHUTDOWN, ASYNC) for group in groups]
    try:
        for group, ticket in zip(groups, tickets, strict=True):
            group.finish(ticket)
        for group in groups:
            group.gpu.release(group)
    except BaseException as error:
        for group in groups:
            group.engine.abandon("it was shut down")
        mpi.abort_at_exit()
        # A failure from before has been raised already.
        if type(error) is not RingReduceError:
            raise
    else:
        for group in groups:
            if group.comm is not None:
                group.comm.Free()
