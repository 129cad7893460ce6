"""Accumulates the gradients that a program passes to `step`, and combines them into updates."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from ringreduce.core.checks import whole_number
from ringreduce.core.errors import MismatchError
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, group_of
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import NO_TERMS, Terms
from ringreduce.job.lifecycle import identities
from ringreduce.training import joining
from ringreduce.training.gradients.parameters import Arrays, Parameters
from ringreduce.training.gradients.window import Window
from ringreduce.training.stateful import Part, TrainingState
from ringreduce.training.updates import Update, UpdatePolicy


@dataclass(frozen=True)
class AveragerOptions:
    how: Arithmetic
    passes_per_step: int
    skip_nonfinite: bool
    process_set: ProcessSet
    mean_of_passes: bool = False  # and not their sum

    def __post_init__(self) -> None:
        if not isinstance(self.process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {self.process_set!r}")
        whole_number(self.passes_per_step, "backward_passes_per_step", minimum=1)


class Replica(NamedTuple):
    """This rank's copy of the model."""

    params: Parameters
    learning_rate: object = None
    # If this is false, `params` has only shapes and dtypes, and the caller compares the replicas.
    has_values: bool = True


# This is a function so that it can run where its errors are reported to the other ranks too.
Look: TypeAlias = Callable[[], Replica]


def count_in(samples: Any) -> Any:
    """A compiled function hands over its batch size as an array."""
    return samples.tolist() if hasattr(samples, "tolist") else samples


class _CountsPart(Part):
    def global_step(self) -> int:
        return int(self.read().global_step)

    def is_accumulating(self) -> bool:
        return bool(self.read().calls)


class Averager:
    """The caller applies each update, and then calls `count`.

    Args:
        model: tells this optimizer from others that a rank has not used yet.
        counter: holds `global_step`, if something else does.
        name: of its collectives, which then need no order among others.
        grace: the number of updates before ranks must have equal steps and parameters.
    """

    # This is (steps, skips) after this rank's latest update, or empty if none since its last join.
    reached: tuple[int, ...] = ()
    _numbers: joining.Numbers = ()  # Pickles of format 1 lack it.

    def __init__(
        self,
        model: str,
        options: AveragerOptions,
        *,
        counter: Any = None,
        name: str | None = None,
        grace: int = 0,
    ) -> None:
        self.options = options
        self.policy = UpdatePolicy(options.how, options.skip_nonfinite, name)
        self.window = Window()
        self.counter = counter or SimpleNamespace(global_step=0)
        self.grace = grace
        self._process_set = options.process_set
        self._name = name
        self._calls = 0  # This counts the calls of step() since the last update.
        joining.register(self, model)

    @property
    def global_step(self) -> int:
        return int(self.counter.global_step)

    @property
    def group(self) -> Group:
        return group_of(self._process_set)

    def step(
        self, look: Look, grads: Arrays, samples: object, averaged: bool = False
    ) -> Update | None:
        """It is collective on an update's last pass. `averaged` grads need no reduction."""
        group = self._numbered_group()
        if self._accumulate(look, grads, samples, averaged):
            return None
        with group.refusing(Kind.ALLREDUCE, self._name):
            replica = look()
            window = self._with_pass(replica.params, grads, samples, averaged, kept=False)
        return self._end_window(group, replica, window)

    def flush(self, look: Look) -> Update | None:
        """Collective."""
        group = self._numbered_group()
        with group.refusing(Kind.ALLREDUCE, self._name):
            replica = look()
            self.window.check_parameters(replica.params)
        return self._end_window(group, replica, self.window)

    def gather(self, look: Look, grads: Arrays, samples: object) -> Window | None:
        """Accumulate as `step` does, but return the full window instead of reducing it."""
        if self._accumulate(look, grads, samples, averaged=False):
            return None
        self.window = self._with_pass(look().params, grads, samples, averaged=False, kept=False)
        return self.take_window()

    def take_window(self) -> Window:
        window, self.window, self._calls = self.window, Window(), 0
        return window

    def count(self, update: Update) -> None:
        self.counter.global_step = update.global_step + 1
        update.params.give_back()

    def compare_replicas(self, params: Parameters, global_step: int, rate: object) -> None:
        """Collective. Call this for an update that has `check_replicas` set."""
        self.policy.check_replicas(self.group, params, global_step, rate)
        self.policy.schedule.checked()

    def join(self, look: Look, flush: Callable[[], object], state: TrainingState) -> int:
        """Serve the others' updates until every rank is here, then take over the last one's state.

        `flush` is the caller's own, which applies an update. Returns that last rank.
        """

        def next_update() -> Terms:
            # Other ranks may be between updates, so accumulated passes wait for their next one.
            return self._terms(look().params) if self.window.passes else NO_TERMS

        if self.reached[:1] > (self.global_step,):  # An earlier state has been loaded since.
            self.reached = ()
        last = joining.join_and_sync(
            self._process_set, state, lambda: self.reached, next_update, flush
        )
        flush()  # This applies any passes that came after the last update of all ranks.
        self.reached = ()
        return last

    def counts_part(self) -> Part:
        """Return the counts as a part of the state. Writing it keeps the accumulated passes."""
        return _CountsPart(self._counts, self._set_counts)

    def restart(self, global_step: int, skipped_steps: int, window: Window) -> None:
        """Go on from a state that was saved, or that the caller keeps."""
        counts = self._counts()
        if counts[:3] != (global_step, skipped_steps, window.passes):
            self._set_counts(joining.Counts(global_step, skipped_steps, window.passes, *counts[3:]))
        self.window = window

    def _counts(self) -> joining.Counts:
        skipped = self.policy.skipped_steps
        return joining.Counts(self.global_step, skipped, self._calls, self._numbers, self.grace)

    def _set_counts(self, counts: joining.Counts) -> None:
        self.counter.global_step, skipped, self._calls, self._numbers, self.grace = counts
        self.policy.restart(skipped)

    def _start_afresh(self) -> None:
        self.take_window()
        self.reached = ()
        self.policy.meet_new_ranks()

    def _numbered_group(self) -> Group:
        group = self.group
        if self._name is None and joining.number_in_job(self._numbers) is None:
            number = identities().next_number(tuple(group.roster.job_ranks))
            self._numbers += ((identities().job_number, number),)
        return group

    def _terms(self, params: Parameters) -> Terms:
        """What ranks must agree on to make an update together."""
        when = "its first global step" if self.grace else f"global step {self.global_step}"
        name = self._name or joining.number_in_job(self._numbers)
        return Terms(optimizer=f"optimizer {name} at {when} with {params.summary()}")

    def _accumulate(self, look: Look, grads: Arrays, samples: object, averaged: bool) -> bool:
        """Add the pass and return True, unless it is the last of its window."""
        if self._calls + 1 >= self.options.passes_per_step:
            return False
        # A refused pass counts too, or this rank would update one call later than the others.
        self._calls += 1
        params = look().params
        self.window = self._with_pass(params, grads, samples, averaged, kept=True)
        params.give_back()
        return True

    def _with_pass(
        self, params: Parameters, grads: Arrays, samples: object, averaged: bool, kept: bool
    ) -> Window:
        count = None if samples is None else self.policy.checked_samples(samples)
        return self.window.plus(params, params.match(grads), count, kept=kept, averaged=averaged)

    def _end_window(self, group: Group, replica: Replica, window: Window) -> Update | None:
        before, self.window, self._calls = (self.window, self._calls), Window(), 0
        params, step, skipped = replica.params, self.global_step, self.policy.skipped_steps
        if self.options.mean_of_passes:
            window = window.mean()
        try:
            rate = None if self.grace else replica.learning_rate
            update = self.policy.update(group, params, window, step, self._terms(params), rate)
            if update and self.grace:
                update = update._replace(check_replicas=False)
            if update and update.check_replicas and replica.has_values:
                self.compare_replicas(params, step, rate)
            elif update and update.rates_differ:
                self.policy.check_replicas(group, Parameters([]), step, rate)
        except MismatchError:
            self.window, self._calls = before  # A rank with bad arguments keeps them too.
            raise
        if self.grace and (update or self.policy.skipped_steps > skipped):
            self.grace -= 1
        self.reached = (step + bool(update), self.policy.skipped_steps)
        if update is None:
            params.give_back()
        return update
