"""What exists between `init` and `shutdown`: the job's process sets and their groups."""

from ringreduce.core.board import Board
from ringreduce.core.calls import Kind
from ringreduce.core.connect import Connector, deadline
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.leaving import leave
from ringreduce.core.objects import gather_objects
from ringreduce.core.process_sets import ProcessSet, global_process_set
from ringreduce.core.submit import signal
from ringreduce.core.timeline import Recording

# Each has a thread and its own shared memory on every member.
_MOST_PROCESS_SETS = 256


class Job:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self.world = connector.whole()
        self.recording = Recording(connector.timeline, self.world)
        everyone = tuple(range(self.world.roster.size))
        self._ids = {everyone: 0}  # of every set, including those that this rank has no object for
        self._next_id = 1
        self._sets = [global_process_set]
        self._boards: list[Board] = []
        _attach(global_process_set, 0, everyone, self.world)

    def groups(self) -> list[Group]:
        return [*self._groups_of_sets(), *(board.group for board in self._boards)]

    def open_board(self, group: Group, terms: str, call: str) -> Board:
        """Collective over the group, whose ranks must give the same `terms`."""
        signal(group, Kind.BARRIER, detail=terms)
        group.gpu.wait_for_matched(group)  # its thread may be using the same communicator
        with deadline(call, group.settings):
            board = Board(self._connector.twin_of(group, warns=True))
        self._boards = [*(each for each in self._boards if each.is_read()), board]
        return board

    def add(self, process_set: ProcessSet) -> None:
        """Collective over the job. Ranks may pass different communicators, as from a Split."""
        world = self.world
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
        set_id = ids.get(ranks, self._next_id)  # a rank that passed COMM_NULL takes the first
        with deadline("add_process_set()", world.settings):
            group = self._connector.subset(ranks, set_id)
        self._ids |= ids
        _attach(process_set, set_id, ranks, group)
        self._next_id += max(1, len(distinct))
        self._sets.append(process_set)

    def remove(self, process_set: ProcessSet) -> bool:
        """Collective over the job."""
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
        groups = self._groups_of_sets()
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
        self._connector.close()

    def _groups_of_sets(self) -> list[Group]:
        return [process_set._group for process_set in self._sets if process_set._group]

    def _ranks_of(self, process_set: ProcessSet) -> tuple[int, ...]:
        if process_set in self._sets:
            raise ValueError(f"duplicate process set: {process_set} is registered already")
        if process_set.mpi_comm is not None:
            return tuple(self._connector.ranks_of(process_set.mpi_comm))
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
