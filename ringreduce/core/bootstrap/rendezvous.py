"""All that a job needs from whatever has started its ranks."""

import abc
import pickle
from collections.abc import Sequence
from typing import Any

from ringreduce._native import SharedMemory, Transport
from ringreduce.core.roster import Roster


class Rendezvous(abc.ABC):
    """A rendezvous tells a rank its number, and lets the ranks exchange a few bytes.

    All ranks make the same calls in the same order, unless a method says otherwise. A call may
    block until they have, so callers put it under a deadline.
    """

    NETWORK = "none"  # This names what `connect` uses, for messages.
    rank: int
    size: int
    slot: int | None = None  # In an elastic job this is the process's place on its host, for life.

    @abc.abstractmethod
    def allgather(self, data: bytes) -> list[bytes]:
        """Return what each rank has passed, in rank order."""

    @abc.abstractmethod
    def subgroup(self, members: Sequence[int]) -> "Rendezvous":
        """Return a rendezvous of these ranks, numbered in this order. Only they call this."""

    @abc.abstractmethod
    def first_on_host(self) -> int:
        """Return the lowest rank with which this one could share memory."""

    def connect(self, roster: Roster, own_host: SharedMemory | None) -> Transport:
        """Link ranks that do not all share memory. Those on this host may have `own_host`."""
        raise NotImplementedError(f"{type(self).__name__} cannot link ranks over a network")

    def ranks_in(self, communicator: Any) -> list[int]:
        """Return the ranks in one of the program's MPI communicators. A rank may ask alone."""
        raise ValueError("this job does not run on MPI. Pass a list of ranks, not a communicator.")

    def hang_up(self) -> None:  # noqa: B027
        """Tell the others, without waiting, that this rank has left a job that has failed."""

    def hung_up(self) -> list[int]:
        """Return some of the ranks that have hung up, if any have. A rank may ask alone."""
        return []

    def disconnected(self) -> list[int]:
        """Return the ranks whose links have ended while they were needed. A rank may ask alone."""
        return []

    def check(self) -> None:  # noqa: B027
        """Raise if the launcher has said that the job cannot go on. A rank may ask alone."""

    def close(self) -> None:  # noqa: B027
        """Free what it holds, without waiting for others. Its subgroups stay open."""

    def share(self, thing: object) -> list[Any]:
        """Return a copy of each rank's object, in rank order."""
        return list(map(pickle.loads, self.allgather(pickle.dumps(thing))))


class OneRank(Rendezvous):
    """The rendezvous of a process that is a whole job by itself."""

    rank, size = 0, 1

    def allgather(self, data: bytes) -> list[bytes]:
        return [data]

    def subgroup(self, members: Sequence[int]) -> Rendezvous:
        return self

    def first_on_host(self) -> int:
        return 0

    def ranks_in(self, communicator: Any) -> list[int]:
        return [0] if communicator else []
