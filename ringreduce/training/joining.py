"""Lets ranks that have run out of data serve the others until those have too."""

import weakref
from collections import Counter
from typing import Protocol

from ringreduce.core.calls import Kind
from ringreduce.core.group import Group
from ringreduce.core.objects import spread_object
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.submit import signal


class Stepper(Protocol):
    """An optimizer, as `join` sees it."""

    _process_set: ProcessSet

    def _counts(self) -> tuple[int, int]: ...
    def _set_counts(self, global_step: int, skipped_steps: int) -> None: ...


# Keyed by what the optimizer trains, and by how many such came before it. That is the same on all
# ranks, even if one has made other optimizers or collected its garbage later.
_live: "weakref.WeakValueDictionary[tuple[str, int], Stepper]" = weakref.WeakValueDictionary()
_made: Counter[str] = Counter()


def register(optimizer: Stepper, model: str) -> None:
    _live[model, _made[model]] = optimizer
    _made[model] += 1


def join(*, process_set: ProcessSet = global_process_set) -> int:
    """Wait until every rank has called this, and return the last that did.

    Meanwhile this rank takes part in the others' allreduces with the op's identity: zeros, for an
    average, whose divisor stays the same. Afterwards every optimizer has the last rank's global
    step, but not its parameters or state. For that, call the optimizer's `join`.
    """
    group = group_of(process_set)
    last = wait_for_all(group)
    assert last is not None
    equalize_steps(process_set, last)
    return last


def wait_for_all(group: Group, recall_for: str = "") -> int | None:
    """Return the last rank to join; or None if the others have begun an operation whose detail is
    `recall_for`, which this rank must then take part in before it joins again."""
    last: int = signal(group, Kind.JOIN, detail=recall_for)
    return None if last < 0 else group.roster.job_ranks[last]


def equalize_steps(process_set: ProcessSet, source: int) -> None:
    own = {key: each for key, each in _live.items() if each._process_set is process_set}
    counts = spread_object(
        group_of(process_set),
        lambda: {key: optimizer._counts() for key, optimizer in own.items()},
        source,
        "global steps",
    )
    for key in own.keys() & counts.keys():
        own[key]._set_counts(*counts[key])
