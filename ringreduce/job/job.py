"""One job: its ranks' links and engines, its process sets, and whether it has failed."""

from collections.abc import Sequence

from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import signal
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.process import ending
from ringreduce.core.process.ending import deadline
from ringreduce.core.settings import Settings
from ringreduce.core.terms import Terms
from ringreduce.job.board import Board
from ringreduce.job.connector import Connector
from ringreduce.job.identities import Identities
from ringreduce.job.leaving import leave
from ringreduce.job.timeline import Recording

# Each has a thread and its own shared memory on every member.
_MOST_PROCESS_SETS = 256


class Job:
    """A process has one at a time. Once that is closed, failed or not, it can open another."""

    def __init__(self, rendezvous: Rendezvous, settings: Settings, jobs_before: int = 0) -> None:
        """Every rank must make one at the same time. The job closes the rendezvous at its end."""
        self._rendezvous = rendezvous
        self._connector = Connector(rendezvous, settings)
        self.identities = Identities(1 + max(rendezvous.share(jobs_before)))
        everyone = tuple(range(rendezvous.size))
        self.world = self._connector.group_of(everyone, 0)
        self.recording = Recording(self._connector.timeline, self.world)
        # This has the id of every set, including those for which this rank has no object.
        self._ids = {everyone: 0}
        self._next_id = 1
        self._sets = [global_process_set]
        self._boards: list[Board] = []
        self._private: list[Group] = []
        _attach(global_process_set, 0, everyone, self.world)
        ending.policy.job_opened(rendezvous.size)

    @property
    def failure(self) -> str | None:
        """Why the job cannot go on, if this rank has found that it cannot."""
        return self._connector.failure.reason

    def groups(self) -> list[Group]:
        return [*self._programs_groups(), *(board.group for board in self._boards)]

    def has_ended(self) -> bool:
        """Has it failed, or has a rank left it?"""
        return bool(self.failure) or self.world.engine.has_ended()

    def process_sets(self) -> list[ProcessSet]:
        """Return those that the program has added."""
        return self._sets[1:]

    def abandon(self, reason: str) -> None:
        """Fail all operations, now and later. Any thread may call this."""
        for group in self.groups():
            group.abandon(reason)

    def open_board(self, group: Group, terms: Terms, call: str) -> Board:
        """Every rank of the group must call this, with the same `terms`."""
        if group.roster.slot is not None:
            raise ValueError(
                "replicas_to_aggregate does not work in an elastic job, whose ranks must all be at "
                "the same global step when they commit. Leave it out."
            )
        signal(group, Kind.BARRIER, terms=terms)
        group.gpu.wait_for_matched(group)  # The NCCL thread may be using the rendezvous.
        with deadline(call, group.settings):
            board = Board(self._connector.twin_of(group, warns=True))
        self._boards = [*(each for each in self._boards if each.is_read()), board]
        return board

    def open_private(self, members: Sequence[int], call: str) -> Group:
        """Make a group that is no process set. Only its members call this."""
        with deadline(call, self.world.settings):
            self._private.append(self._connector.group_of(members, None))
        return self._private[-1]

    def close_private(self, group: Group) -> None:
        if group in self._private:
            self._private.remove(group)
            leave([group])

    def add(self, process_set: ProcessSet) -> None:
        """Every rank must call this. They may pass different communicators, as from a Split."""
        world = self.world
        if world.roster.slot is not None:
            self._add_elastic(process_set)
            return
        with world.refusing(Kind.ALLGATHER):
            ranks = self._ranks_of(process_set)
        from_comm = process_set.mpi_comm is not None
        proposals = gather_objects(world, ranks, f"add_process_set{from_comm * ' of a comm'}")
        distinct = sorted(set(proposals) - {()})
        members_agree = all(proposals[rank] == each for each in distinct for rank in each)
        if not members_agree or (len(distinct) > 1 and not from_comm):
            raise self._disagreement("add_process_set", proposals)
        if duplicate := next((each for each in distinct if each in self._ids), None):
            raise ValueError(
                f"duplicate process set: ranks {list(duplicate)} are already set "
                f"{self._ids[duplicate]}. Use that one."
            )
        if len(self._ids) - 1 + len(distinct) > _MOST_PROCESS_SETS:
            raise ValueError(
                f"the limit is {_MOST_PROCESS_SETS} process sets. Call remove_process_set on some."
            )

        ids = {each: self._next_id + index for index, each in enumerate(distinct)}
        set_id = ids.get(ranks, self._next_id)  # A rank that passed COMM_NULL takes the first id.
        with deadline("add_process_set()", world.settings):
            group = self._connector.group_of(ranks, set_id) if world.roster.rank in ranks else None
        self._ids |= ids
        _attach(process_set, set_id, ranks, group)
        self._next_id += max(1, len(distinct))
        self._sets.append(process_set)

    def _add_elastic(self, process_set: ProcessSet) -> None:
        """The set gets those of its ranks that this job has, so it may be empty or like another."""
        world, own = self.world, (self.world.expected or self.world.roster)
        with world.refusing(Kind.ALLGATHER):
            if process_set in self._sets or process_set.mpi_comm is not None:
                self._ranks_of(process_set)  # This raises.
        asked = tuple(process_set._asked_for or process_set.ranks or ())
        proposals = [] if world.expected else gather_objects(world, asked, "add_process_set")
        if len(set(proposals)) > 1:
            raise self._disagreement("add_process_set", proposals)
        ranks, group = tuple(rank for rank in asked if rank < own.size), None
        if own.rank in ranks:
            with deadline("add_process_set()", world.settings):
                group = self._connector.group_of([0] if world.expected else ranks, self._next_id)
        process_set._asked_for = list(asked)
        _attach(process_set, self._next_id, ranks, group)
        self._next_id += 1
        self._sets.append(process_set)

    def remove(self, process_set: ProcessSet) -> bool:
        """Every rank must call this, whether it is a member or not."""
        with self.world.refusing(Kind.ALLGATHER):
            if not isinstance(process_set, ProcessSet):
                raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
        removable = process_set in self._sets[1:]
        # Sets are added by all ranks together, so the position identifies one.
        position = self._sets.index(process_set) if removable else None
        proposals = gather_objects(self.world, (position, process_set.ranks), "remove_process_set")
        if len({position for position, _ in proposals}) > 1:
            raise self._disagreement("remove_process_set", [tuple(r or ()) for _, r in proposals])
        if not removable:
            return False
        for _, ranks in proposals:
            self._ids.pop(tuple(ranks), None)
        self._sets.remove(process_set)
        group = process_set._group
        _detach(process_set)
        leave([group] if group else [])
        return True

    def close(self) -> None:
        try:
            self._leave()
        finally:
            if self.failure:
                ending.policy.job_failed()

    def _leave(self) -> None:
        groups, self._private = self._programs_groups(), []
        for process_set in self._sets:
            _detach(process_set)
        try:
            leave(groups)
        finally:
            for board in self._boards:
                board.close()
            for board in self._boards:
                board.wait_until_left()
            self._connector.gpu.close()
            self.recording.close()
            self._rendezvous.close()

    def _programs_groups(self) -> list[Group]:
        return [*(each._group for each in self._sets if each._group), *self._private]

    def _ranks_of(self, process_set: ProcessSet) -> tuple[int, ...]:
        if process_set in self._sets:
            raise ValueError(f"duplicate process set: {process_set} is registered already")
        if process_set.mpi_comm is not None:
            return tuple(self._rendezvous.ranks_in(process_set.mpi_comm))
        ranks, size = tuple(process_set.ranks or ()), self.world.roster.size
        if ranks[-1] >= size:
            raise ValueError(f"the process set has rank {ranks[-1]}, but the job has {size} ranks")
        return ranks

    def _disagreement(self, call: str, proposals: list[tuple[int, ...]]) -> MismatchError:
        found = "; ".join(
            f"{self.world.roster.name(r for r, p in enumerate(proposals) if p == each)} "
            f"passed {list(each)}"
            for each in dict.fromkeys(proposals)
        )
        return MismatchError(
            f"Mismatched process sets in {call}: {found}. Every rank of the job must pass the same "
            "set, member or not."
        )


def _attach(
    process_set: ProcessSet, set_id: int, ranks: tuple[int, ...], group: Group | None
) -> None:
    process_set.process_set_id, process_set.ranks, process_set._group = set_id, list(ranks), group


def _detach(process_set: ProcessSet) -> None:
    process_set.process_set_id = process_set._group = None
