"""Keeps one optimizer's state divided among the ranks that train, and moves it when they change.

The *owners* are the ranks that have a shard. One that has called join() cannot update its shard, so
it waits to be recalled, and hands that over to the others at their next step.
"""

import abc
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ringreduce.core.collectives.objects import gather_from_active, gather_objects
from ringreduce.core.collectives.submit import (
    GROUPED,
    IN_PLACE,
    INTO,
    JOINABLE,
    submit_by_device,
)
from ringreduce.core.errors import MismatchError, RingReduceError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, group_of
from ringreduce.core.groups.world import world
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import is_on_gpu
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.job.identities import OptimizerKey
from ringreduce.job.lifecycle import identities
from ringreduce.training.shards.division import Extent, divide

# This has what the optimizer remembers about each parameter, by place, with arrays in host memory.
SlotsByPlace = dict[int, dict[str, Any]]

ROLL_CALL = Terms("a sharded optimizer's step")
_ELEMENTS_AT_ONCE = 1 << 22
_NOT_WHOLE = (
    "with sharded=True each rank has only a part of the optimizer's state. Have every rank call "
    "consolidate_state_dict(), and save what that returns."
)

_live: "weakref.WeakValueDictionary[OptimizerKey, Shards]" = weakref.WeakValueDictionary()


class _View(NamedTuple):
    """What one rank knows of an optimizer's shards. The one with the most moves is the newest."""

    moves: int
    owners: tuple[int, ...]
    is_whole: bool


class Shards(abc.ABC):
    """A parameter is known by its *place* among all of the optimizer's."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        # Each rank has all of the state at first, and after a load, until the next step.
        self.is_whole = True
        self._owners: tuple[int, ...] = ()  # It is empty for all ranks.
        self._moves = 0  # A rank that has handed over its shard misses later moves.
        self._is_lost = False
        self._has_stepped = False  # in this job. Unlike `is_whole`, it is equal on all ranks.
        self._consolidated: SlotsByPlace | None = None
        self._known: tuple[object, list[dict[int, slice]]] = (None, [])
        ranks = "" if process_set.process_set_id in (0, None) else process_set._asked_for
        self._key = identities().next_key(f"shards {ranks} {self.shapes()}")
        _live[self._key] = self

    @abc.abstractmethod
    def extents(self) -> list[list[Extent]]:
        """Describe the parameters, group by group."""

    @abc.abstractmethod
    def shapes(self) -> list[tuple[int, ...]]: ...

    @abc.abstractmethod
    def read(self) -> SlotsByPlace:
        """The arrays may be the optimizer's own."""

    @abc.abstractmethod
    def write(self, slots: SlotsByPlace) -> None:
        """Replace all of the state. The optimizer may keep the arrays."""

    def own_pieces(self) -> list[slice | None]:
        """Collective. Begins a step, and returns this rank's elements of each parameter.

        A slice with no bounds stands for a whole parameter, in its own shape.
        """
        group, self._consolidated = self._group, None
        _call_roll(group, self)
        self._narrow(group)
        pieces = zip(self._pieces(group), self._flat_extents(), strict=True)
        rank = group.roster.rank
        return [
            None if rank not in by_rank else by_rank[rank] if extent.is_split else slice(None)
            for by_rank, extent in pieces
        ]

    def spread(self, params: dict[int, Array]) -> None:
        """Collective. Ends a step: gives all ranks the pieces of these contiguous parameters."""
        group, terms, pieces = self._group, Terms("sharded parameters"), self._pieces(self._group)
        flat = {place: array.reshape(-1) for place, array in params.items()}
        if not any(map(is_on_gpu, flat.values())):
            nothing, rank = slice(0), group.roster.rank
            own = [array[pieces[place].get(rank, nothing)] for place, array in flat.items()]
            given = own, [[array] for array in flat.values()]
            mode = GROUPED | INTO | JOINABLE
            group.finish(group.engine.submit(Kind.ALLGATHER, given, mode, None, None, terms, group))
            return
        for owner in self._owners_in(group):  # A gather on the GPU would need a second model.
            theirs = [
                a[pieces[place][owner]] for place, a in flat.items() if owner in pieces[place]
            ]
            root = group.roster.job_ranks[owner]
            submit_by_device(group, Kind.BROADCAST, theirs, IN_PLACE | JOINABLE, root, terms)

    def gather(self) -> SlotsByPlace:
        """Collective, once there has been a step. Returns a copy of all of the state."""
        if self._has_stepped or not self.is_whole:
            _call_roll(self._group, self)
        return self.saved() if self.is_whole else dict(self._gathered(self._group))

    def consolidate(self) -> None:
        """Collective. Until the next step, `saved` then works on any rank alone."""
        self._consolidated = self.gather()

    def saved(self) -> SlotsByPlace:
        if self.is_whole:
            return {place: _cut(slots, slice(None), False) for place, slots in self.read().items()}
        if self._consolidated is None:
            raise RuntimeError(_NOT_WHOLE)
        return self._consolidated

    def loaded(self) -> None:
        self.is_whole, self._is_lost, self._consolidated = True, False, None

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"the optimizer cannot be copied or pickled: {_NOT_WHOLE}")

    @property
    def _group(self) -> Group:
        if self._is_lost:
            raise RingReduceError(
                "this sharded optimizer's state was lost with a rank. Put it in the elastic state."
            )
        return group_of(self.process_set)

    def _flat_extents(self) -> list[Extent]:
        return [extent for group in self.extents() for extent in group]

    def _owners_in(self, group: Group) -> tuple[int, ...]:
        return self._owners or tuple(range(group.roster.size))

    def _pieces(self, group: Group) -> list[dict[int, slice]]:
        given = self.extents(), self._owners_in(group)
        if given != self._known[0]:
            self._known = given, divide(*given)
        return self._known[1]

    def _narrow(self, group: Group) -> None:
        if self.is_whole:
            self._keep(iter(self.read().items()), self._pieces(group), group.roster.rank)

    def _keep(
        self, whole: Iterator[tuple[int, dict[str, Any]]], pieces: list[dict[int, slice]], rank: int
    ) -> None:
        extents = self._flat_extents()
        own = ((place, slots) for place, slots in whole if rank in pieces[place])
        self.write({p: _cut(slots, pieces[p][rank], extents[p].is_split) for p, slots in own})
        self.is_whole, self._has_stepped, self._consolidated = False, True, None

    def _give_to(
        self, owners: tuple[int, ...], whole: Iterator[tuple[int, dict[str, Any]]], group: Group
    ) -> None:
        self._keep(whole, divide(self.extents(), owners), group.roster.rank)
        self._owners, self._moves = owners, self._moves + 1

    def _gathered(self, group: Group) -> Iterator[tuple[int, dict[str, Any]]]:
        """Collective. Yields each parameter's whole state, and holds only a few at a time."""
        own, shapes, extents = self.read(), self.shapes(), self._flat_extents()
        for places in _in_batches(extents):
            given = {place: own[place] for place in places if place in own}
            everyone = gather_objects(group, given, "sharded state", None, JOINABLE)
            for place in places:
                if parts := [each[place] for each in everyone if place in each]:
                    is_split = extents[place].is_split
                    yield place, _joined(parts, shapes[place]) if is_split else parts[0]


def refuse_with_shards(sharded: bool, relaxed: object) -> None:
    if sharded and relaxed:
        raise ValueError(
            "sharded=True needs every rank in every update, so it does not work with "
            "replicas_to_aggregate. Leave out one of them."
        )


def recall_for_shards(group: Group) -> Terms:
    """Return what a joined rank waits for, while it has any of an optimizer's state."""
    rank = group.roster.rank
    has_one = any(each.is_whole or rank in each._owners_in(group) for each in _of(group).values())
    return ROLL_CALL if has_one else NO_TERMS


def hand_over_shards(group: Group) -> None:
    _call_roll(group, None)


def make_whole() -> None:
    """Collective. Until its next step, each rank can then save the state alone, or leave."""
    own = {k: e for k, e in sorted(_live.items()) if e._has_stepped and e.process_set.included()}
    # Each rank frees a dropped optimizer when its own garbage collector happens to run.
    everyone = gather_from_active(world(), set(own), "sharded optimizers")
    for key, each in own.items():
        if all(key in everyone[rank] for rank in everyone.keys() & each._group.roster.job_ranks):
            each.write(each.gather())
            each.loaded()
            each._has_stepped = False


def forget_owners() -> None:
    """Call this in a new job."""
    for each in _live.values():
        each._owners, each._moves, each._is_lost = (), 0, not each.is_whole
        each._has_stepped = False


def _of(group: Group) -> dict[OptimizerKey, Shards]:
    known = sorted(_live.items())
    return {key: e for key, e in known if e.process_set._group is group and not e._is_lost}


def refuse_partial_load(group: Group, are_whole: dict[int, bool]) -> None:
    """A rank that has loaded a state has lost its shard of the one that the others have."""
    if (loaders := [rank for rank in are_whole if are_whole[rank]]) and not all(are_whole.values()):
        raise MismatchError(
            f"{group.roster.name(loaders)} loaded a sharded optimizer's state, and other ranks did "
            "not. Load it on all, or call broadcast_optimizer_state from a rank that has."
        )


def _call_roll(group: Group, caller: Shards | None) -> None:
    """Collective. Afterwards every sharded optimizer of the group is owned by the active ranks.

    A rank that has joined has no `caller`.
    """
    own = _of(group)
    known = {key: _View(e._moves, e._owners_in(group), e.is_whole) for key, e in own.items()}
    told = caller.is_whole if caller else None, known
    everyone = gather_from_active(group, told, ROLL_CALL.purpose, "shards")
    are_whole = {rank: is_whole for rank, (is_whole, _) in everyone.items() if is_whole is not None}
    refuse_partial_load(group, are_whole)
    active = tuple(are_whole)
    for key, each in own.items():
        # A rank may have freed it, or not have made it yet.
        views = {rank: theirs[key] for rank, (_, theirs) in everyone.items() if key in theirs}
        if not views.keys() >= set(active):
            continue
        each._moves, each._owners, _ = max(views.values())
        if each._owners == active and len(views) == len(active):
            continue
        have_shards = {rank for rank, view in views.items() if not view.is_whole}
        if have_shards.isdisjoint(active):
            each._give_to(active, iter(each.read().items()), group)
        elif each._owners != active and have_shards >= {*each._owners, *everyone}:
            each._give_to(active, each._gathered(group), group)
    if caller and (gone := sorted({*caller._owners_in(group)} - {*active})):
        raise MismatchError(
            f"{group.roster.name(gone)} joined without handing over a part of a sharded "
            "optimizer's state. Every rank must keep the optimizer until join() returns."
        )


def _in_batches(extents: Sequence[Extent]) -> Iterator[range]:
    first = size = 0
    for place, extent in enumerate(extents, 1):
        size += extent.size
        if size >= _ELEMENTS_AT_ONCE or place == len(extents):
            yield range(first, place)
            first, size = place, 0


def _is_by_element(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0


def _cut(slots: dict[str, Any], piece: slice, is_split: bool) -> dict[str, Any]:
    def own(value: Any) -> Any:
        part = value.reshape(-1)[piece] if is_split and _is_by_element(value) else value
        return part.copy("K") if isinstance(part, np.ndarray) else part

    return {name: own(value) for name, value in slots.items()}


def _joined(parts: list[dict[str, Any]], shape: tuple[int, ...]) -> dict[str, Any]:
    """Every piece has its own copy of counts such as the step, and they are equal."""
    return {
        name: np.concatenate([each[name] for each in parts]).reshape(shape)
        if _is_by_element(value)
        else value
        for name, value in parts[0].items()
    }
