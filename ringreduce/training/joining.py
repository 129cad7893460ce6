"""Lets ranks that have run out of data serve the others until those have too."""

import contextlib
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple, Protocol

from ringreduce.core.calls import Kind
from ringreduce.core.errors import RankLostError
from ringreduce.core.group import Group
from ringreduce.core.objects import gather_objects, spread_object
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.submit import ASYNC, signal
from ringreduce.training.stateful import State


class Counts(NamedTuple):
    """What must be equal on all ranks for an optimizer to carry on."""

    global_step: int
    skipped_steps: int
    calls: int  # of step(), since the last update
    number: int | None
    grace: int = 0  # updates before ranks must have equal steps and parameters


class Stepper(Protocol):
    """An optimizer, as `join` sees it."""

    _process_set: ProcessSet

    def _counts(self) -> Counts: ...
    def _set_counts(self, counts: Counts) -> None: ...


class Follower(Protocol):
    """An optimizer that goes on applying updates while its rank is joined."""

    group: Group
    is_at_rest: bool
    failure: Exception | None  # that it has raised

    def is_open(self) -> bool: ...
    def leave(self) -> None: ...
    def catch_up(self) -> bool: ...
    def settle(self) -> None: ...


# In the order of their making, which is the same on all ranks.
_followers: "weakref.WeakValueDictionary[int, Follower]" = weakref.WeakValueDictionary()
_follower_numbers = itertools.count()
# Keyed by what the optimizer trains, and by how many such came before it: the best way to pair
# one that has no number yet, whatever else a rank has made and whenever it collects its garbage.
_live: "weakref.WeakValueDictionary[tuple[str, int], Stepper]" = weakref.WeakValueDictionary()
_made: Counter[str] = Counter()
_used: defaultdict[tuple[int, ...], int] = defaultdict(int)  # by the ranks that train together


def register(optimizer: Stepper, model: str) -> tuple[str, int]:
    if optimizer._process_set is not global_process_set:  # which only its members may make
        model += f" on {optimizer._process_set.ranks}"
    key = model, _made[model]
    _live[key] = optimizer
    _made[model] += 1
    return key


def register_follower(follower: Follower) -> None:
    _followers[next(_follower_numbers)] = follower


def followers() -> list[Follower]:
    return [each for each in _followers.values() if not each.failure and each.is_open()]


def next_number(group: Group) -> int:
    """Tells optimizers over like models apart. Given at first use, since one rank may make more."""
    ranks = tuple(group.roster.job_ranks)
    _used[ranks] += 1
    return _used[ranks]


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called this, and return the last that did.

    Meanwhile this rank takes part in the others' allreduces with the op's identity: zeros, for an
    average, whose divisor stays the same. Afterwards every optimizer has the last rank's global
    step, but not its parameters or state. For that, call the optimizer's `join`.
    """
    return join_and_sync(process_set, State([]))


def join_and_sync(
    process_set: ProcessSet,
    state: State,
    reached: Callable[[], tuple[int, ...]] = tuple,
    recall_for: Callable[[], str] = lambda: "",
    serve: Callable[[], object] = lambda: None,
) -> int:
    """Wait until every rank is here, take over `state` from the last to come, and return that rank.

    Args:
        reached: gives the steps and skips after this rank's latest update of the optimizer. After
            another optimizer's join all ranks come at once, so the furthest counts as the last.
        recall_for: while this rank still has gradients to hand over, it gives the detail of the
            operation that can take them.
        serve: is called to take part in that operation, when the others begin it.
    """
    group = group_of(process_set)
    while (last := _wait_for_all(group, recall_for())) is None:
        serve()
    everyone = gather_objects(group, reached(), "the updates made")
    by_rank = dict(zip(group.roster.job_ranks, everyone, strict=True))
    source = max(by_rank, key=lambda rank: (by_rank[rank], rank == last))
    _equalize_steps(process_set, source)
    state.sync(group, source)
    return last


def _wait_for_all(group: Group, recall_for: str) -> int | None:
    """Return the last rank to join; or None if the others have begun an operation whose detail is
    `recall_for`, which this rank must then take part in before it joins again."""
    own = [each for each in followers() if each.group is group]
    _on_each(own, lambda each: each.leave())
    ticket = signal(group, Kind.JOIN, ASYNC, recall_for)
    last: int = group.finish(ticket, lambda: _on_each(own, lambda each: each.catch_up()))
    group.gpu.serve()
    if last < 0:
        return None
    _on_each(own, lambda each: each.settle())
    return group.roster.job_ranks[last]


def _on_each(followers: list[Follower], act: Callable[[Follower], bool | None]) -> bool:
    """Is any answer true?"""
    answers = []
    for follower in followers:
        # Another rank has collected its garbage sooner. If it is gone itself, the join says so.
        with contextlib.suppress(RankLostError):
            answers.append(act(follower))
    return any(answers)


def _equalize_steps(process_set: ProcessSet, source: int) -> None:
    own = {key: each for key, each in _live.items() if each._process_set is process_set}
    group = group_of(process_set)
    ranks = tuple(group.roster.job_ranks)
    _used[ranks], counts = spread_object(
        group,
        lambda: (_used[ranks], {key: optimizer._counts() for key, optimizer in own.items()}),
        source,
        "global steps",
    )
    by_number = {optimizer._counts().number: optimizer for optimizer in own.values()}
    for key, theirs in counts.items():
        if theirs.number and theirs.number in by_number:
            by_number[theirs.number]._set_counts(theirs)
        elif key in own and own[key]._counts().number is None:  # this rank had no data for it
            own[key]._set_counts(theirs)
