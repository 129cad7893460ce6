"""How a rank leaves its groups."""

from ringreduce._native import Status
from ringreduce.core.collectives.submit import ASYNC, signal
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group


def leave(groups: list[Group]) -> None:
    tickets = [signal(group, Kind.SHUTDOWN, ASYNC) for group in groups]
    try:
        for group, ticket in zip(groups, tickets, strict=True):
            group.finish(ticket)
        for group in groups:
            group.gpu.release(group)
    except BaseException as error:
        for group, ticket in zip(groups, tickets, strict=True):
            group.abandon("it was shut down")
            if ticket.status is Status.FAILED:  # The others have not heard that this rank leaves.
                group.rendezvous.hang_up()
        # A failure from before has been raised already, and in an elastic job ringrun reports it.
        is_elastic = groups[0].roster.slot is not None and isinstance(error, RingReduceError)
        if type(error) is not RingReduceError and not is_elastic:
            raise
    else:
        for group in groups:
            group.rendezvous.close()
