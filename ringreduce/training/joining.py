"""Lets ranks that have run out of data serve the others until those have too."""

import contextlib
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from ringreduce.core.collectives.objects import gather_objects, spread_object
from ringreduce.core.collectives.submit import ASYNC, signal
from ringreduce.core.errors import RankLostError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.job.identities import OptimizerKey
from ringreduce.job.lifecycle import identities
from ringreduce.training.shards.shards import (
    ROLL_CALL,
    forget_owners,
    hand_over_shards,
    recall_for_shards,
)
from ringreduce.training.stateful import TrainingState

# For each job in which an optimizer has stepped, this has the job's number and the optimizer's.
Numbers: TypeAlias = tuple[tuple[int, int], ...]


class Counts(NamedTuple):
    """What must be equal on all ranks for an optimizer to carry on."""

    global_step: int
    skipped_steps: int
    calls: int  # calls of step() since the last update
    numbers: Numbers = ()
    grace: int = 0  # Ranks may differ in step and parameters for this many more updates.


class Joinable(Protocol):
    """An optimizer, as `join` sees it."""

    _process_set: ProcessSet

    def _counts(self) -> Counts: ...
    def _set_counts(self, counts: Counts) -> None: ...

    def _start_afresh(self) -> None:
        """Forget all gradients, and all that was under way in a job that has ended."""


class Follower(Protocol):
    """An optimizer that goes on applying updates while its rank is joined."""

    group: Group
    is_at_rest: bool
    failure: Exception | None  # It has already raised this error.

    def is_open(self) -> bool: ...
    def leave(self) -> None: ...
    def catch_up(self) -> bool: ...
    def settle(self) -> None: ...


# An optimizer can outlive the job in which it was made.
_live: "weakref.WeakValueDictionary[OptimizerKey, Joinable]" = weakref.WeakValueDictionary()


def register(optimizer: Joinable, model: str) -> OptimizerKey:
    # Only the members of another process set need to make its optimizers.
    if optimizer._process_set is not global_process_set:
        model += f" on {optimizer._process_set._asked_for or optimizer._process_set.ranks}"
    key = identities().next_key(model)
    _live[key] = optimizer
    return key


def start_afresh() -> None:
    forget_owners()
    for optimizer in list(_live.values()):
        optimizer._start_afresh()


def number_in_job(numbers: Numbers) -> int | None:
    return dict(numbers).get(identities().job_number)


def followers() -> list[Follower]:
    return [each for each in identities().followers if not each.failure and each.is_open()]


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called this, and return the last that did.

    Meanwhile this rank takes part in the others' allreduces with the op's identity: zeros, for an
    average, whose divisor stays the same. Afterwards every optimizer has the last rank's global
    step, but not its parameters or state. For that, call the optimizer's `join`.

    A joined rank passes a `barrier`. Collectives other than that and `allreduce` raise
    `MismatchError` while any rank has joined. Each process set joins on its own.
    """
    return join_and_sync(process_set, TrainingState([]))


def join_and_sync(
    process_set: ProcessSet,
    state: TrainingState,
    reached: Callable[[], tuple[int, ...]] = tuple,
    recall_for: Callable[[], Terms] = Terms,
    serve: Callable[[], object] = lambda: None,
) -> int:
    """Wait until every rank is here, take over `state` from the last to come, and return that rank.

    Args:
        reached: gives the steps and skips after this rank's latest update of the optimizer. After
            another optimizer's join all ranks come at once, so the furthest counts as the last.
        recall_for: while this rank still has gradients to hand over, it gives the terms of the
            operation that can take them.
        serve: is called to take part in that operation, when the others begin it.
    """
    group = group_of(process_set)
    while (last := _wait_for_all(group, terms := _next_call(group, recall_for()))) is None:
        hand_over_shards(group) if terms == ROLL_CALL else serve()
    everyone = gather_objects(group, reached(), "the updates made")
    by_rank = dict(zip(group.roster.job_ranks, everyone, strict=True))
    source = max(by_rank, key=lambda rank: (by_rank[rank], rank == last))
    _equalize_steps(process_set, source)
    state.sync(group, source)
    return last


def _next_call(group: Group, for_passes: Terms) -> Terms:
    return recall_for_shards(group) if for_passes == NO_TERMS else for_passes


def _wait_for_all(group: Group, recall_for: Terms) -> int | None:
    """Return the last rank to join, or None if the others need this one for `recall_for`."""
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
    """Call `act` on each follower, and return whether any call returned True."""
    answers = []
    for follower in followers:
        # Another rank may have freed this optimizer. If that rank has exited, the join reports it.
        with contextlib.suppress(RankLostError):
            answers.append(act(follower))
    return any(answers)


def _equalize_steps(process_set: ProcessSet, source: int) -> None:
    own = {key: each for key, each in _live.items() if each._process_set is process_set}
    group = group_of(process_set)
    ranks, used = tuple(group.roster.job_ranks), identities().used
    used[ranks], counts = spread_object(
        group,
        lambda: (used[ranks], {key: optimizer._counts() for key, optimizer in own.items()}),
        source,
        "global steps",
    )
    keys = {number: key for key, optimizer in own.items() for number in optimizer._counts().numbers}
    for key, theirs in list(counts.items()):
        same = next((keys[each] for each in reversed(theirs.numbers) if each in keys), None)
        if same in own:
            own.pop(same)._set_counts(counts.pop(key))
    # The rest have not stepped on both ranks, so only the order in which they were made is left.
    for key in counts.keys() & own.keys():
        if number_in_job(own[key]._counts().numbers) is None:
            own[key]._set_counts(counts[key])
