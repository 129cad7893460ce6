"""Who is in the job, where each rank runs, and how to name them in a message."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

_HOSTS_NAMED = 8


@dataclass(frozen=True)
class Roster:
    """A set of ranks. Here they count from 0, but messages give their numbers in the job."""

    rank: int
    job_ranks: Sequence[int]
    hostnames: Sequence[str]
    # For each rank, the lowest of the job's ranks on its host. Two hosts can have the same name.
    leaders: Sequence[int]
    # This maps a rank of the job to its process id, if this process can see it.
    pids: Mapping[int, int] = field(default_factory=dict)
    slot: int | None = None  # An elastic job gives this.

    @cached_property
    def size(self) -> int:
        return len(self.leaders)

    @cached_property
    def has_the_jobs_numbers(self) -> bool:
        return list(self.job_ranks) == list(range(self.size))

    @cached_property
    def local_rank(self) -> int:
        return self.leaders[: self.rank].count(self.leaders[self.rank])

    @cached_property
    def seat(self) -> int:
        """This is the local rank that the program sees. It picks a GPU, so it must never change."""
        return self.local_rank if self.slot is None else self.slot

    @cached_property
    def local_size(self) -> int:
        return self.leaders.count(self.leaders[self.rank])

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.size

    @cached_property
    def cross_rank(self) -> int:
        return self._cross_hosts().index(self.leaders[self.rank])

    @cached_property
    def cross_size(self) -> int:
        return len(self._cross_hosts())

    def _cross_hosts(self) -> list[int]:
        """The hosts that have a rank with this one's local rank."""
        return [
            leader for leader, ranks in Counter(self.leaders).items() if ranks > self.local_rank
        ]

    def subset(self, members: Sequence[int]) -> "Roster":
        """This rank must be among the members."""
        return Roster(
            members.index(self.rank),
            [self.job_ranks[rank] for rank in members],
            [self.hostnames[rank] for rank in members],
            [self.leaders[rank] for rank in members],
            self.pids,
            self.slot,
        )

    def on_own_host(self) -> list[int]:
        return [rank for rank, each in enumerate(self.leaders) if each == self.leaders[self.rank]]

    def dead_ranks(self) -> list[int]:
        """Only deaths on this host can be seen."""
        pids = enumerate(map(self.pids.get, self.job_ranks))
        return [rank for rank, pid in pids if pid and not os.path.exists(f"/proc/{pid}")]

    def name(self, ranks: Iterable[int]) -> str:
        """For example, 'ranks 0-2, 5 on a and rank 3 on b'."""
        by_host: dict[str, list[int]] = {}
        for rank in sorted(ranks):
            by_host.setdefault(self.hostnames[rank], []).append(self.job_ranks[rank])
        parts = [f"{_ranges(members)} on {host}" for host, members in by_host.items()]
        if len(parts) > _HOSTS_NAMED:
            parts[_HOSTS_NAMED:] = [f"ranks on {len(parts) - _HOSTS_NAMED} more hosts"]
        return " and ".join(parts)

    def name_self(self) -> str:
        return self.name([self.rank])


def _ranges(ranks: list[int]) -> str:
    spans: list[str] = []
    for _, pairs in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(spans)}"
