"""Keeps the ranks of a `fit` together, whatever a callback does on one of them alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ringreduce.core.collectives.objects import gather_from_active, gather_objects
from ringreduce.core.collectives.submit import IN_PLACE, submit
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import global_process_set, group_of
from ringreduce.core.ops import Sum
from ringreduce.core.terms import Terms
from ringreduce.keras import keras_2
from ringreduce.keras.backends import backend
from ringreduce.keras.collectives import broadcast_variables, spread_state
from ringreduce.keras.optimizer import wrapper_of, wrappers_in
from ringreduce.keras.wrapper import state_without
from ringreduce.training import joining
from ringreduce.training.gradients.checksums import checksums
from ringreduce.training.variables import labelled
from ringreduce.training.wrapper import label_of

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# The broadcast may come only after the first batch, so replicas are compared after the second.
_BATCHES_BEFORE_CHECK = 2


class Team:
    """A model, its optimizers, and the set of ranks that train it together."""

    def __init__(self, model: Any, more_local: Sequence[Any]) -> None:
        self.model = model
        self.wrappers = wrappers_in(model)
        sets = [wrapper.averager.options.process_set for wrapper in self.wrappers]
        self.process_set = sets[0] if sets else global_process_set
        self.has_one_set = all(each is self.process_set for each in sets)
        self.local = [*more_local, *(v for each in self.wrappers for v in each.local.values())]
        self.optimizers = [wrapper.optimizer for wrapper in self.wrappers]
        compiled = getattr(model, "optimizer", None)
        if compiled is not None and not wrapper_of(compiled):
            self.optimizers.insert(0, compiled)

    @property
    def group(self) -> Group:
        return group_of(self.process_set)

    def shared(self, weights: Sequence[Any]) -> list[Any]:
        own = set(map(backend.key_of, self.local))
        return [weight for weight in weights if backend.key_of(weight) not in own]

    def fingerprints(self) -> list[list[int]]:
        """Return checksums of the trained weights, and then of each optimizer's state."""
        states = [state_without(optimizer, self.local) for optimizer in self.optimizers]
        # Weights that are not trained differ between ranks anyway.
        parts = [self.shared(keras_2.weights_of(self.model, "trainable_weights")), *states]
        return [checksums(backend.read(part)) for part in parts]

    def spread(self, root_rank: int) -> None:
        for part in range(1 + len(self.optimizers)):
            self.spread_part(part, root_rank)

    def spread_part(self, part: int, root_rank: int) -> None:
        """Broadcast the weights (part 0) or an optimizer's state. Every rank must call this."""
        if part == 0:
            broadcast_variables(
                self.shared(keras_2.weights_of(self.model)), root_rank, self.process_set
            )
            return
        wrapper = wrapper_of(optimizer := self.optimizers[part - 1])
        ranks = wrapper.averager.options.process_set if wrapper else self.process_set
        if ranks is self.process_set or (ranks.included() and root_rank in (ranks.ranks or ())):
            spread_state(optimizer, root_rank, self.model, ranks, self.local)


class _Plan(NamedTuple):
    """What a rank's `fit` is going to do."""

    epochs: int | None
    has_callbacks: bool
    has_batch_callbacks: bool


class _Outcome(NamedTuple):
    """What the callbacks for one event have done on one rank."""

    stops: bool
    initial_epoch: int | None
    fingerprints: list[list[int]]
    earlier: list[list[int]]  # These are the fingerprints from before the callbacks ran.
    is_replica: bool  # The model is meant to be equal on all ranks.


class Fit(keras_2.EitherCallback):
    """Runs after all other callbacks, while its `_Opening` runs before them.

    It *follows* the callbacks in between: what they decide or change on one rank reaches all ranks.
    """

    def __init__(self, held: Any) -> None:
        super().__init__()
        self._held = held
        self.harmless: list[Any] = [self]
        self.root_rank: int | None = None
        self.local: Sequence[Any] = []
        self.join: Callable[[], None] | None = None
        self._team: Team | None = None  # This is set only while it follows the callbacks.
        self._votes = self._checks = self._is_training = False
        self._batches = 0  # These have run since the ranks last waited for each other.
        self._before: list[list[int]] = []

    @classmethod
    def around(cls, held: Any, model: Any) -> "Fit":
        """Return the Fit in the CallbackList `held`, after adding one if there is none."""
        fit = next((each for each in held.callbacks if isinstance(each, cls)), None)
        if fit is None:
            fit = cls(held)
            fit.harmless.append(opening := _Opening(fit))
            held.callbacks = [opening, *held.callbacks, fit]
        fit.set_model(model)
        return fit

    @backend.in_order
    def begin(self) -> None:
        """Agree with all ranks to follow if any has a callback and all run the same epochs."""
        team, self._team, self._batches = Team(self.model, self.local), None, 0
        self._votes = self._checks = False
        if not team.has_one_set or team.process_set.included() is False:
            return
        passive = keras_2.in_either("callbacks.History") + keras_2.in_either(
            "callbacks.ProgbarLogger"
        )
        others = [
            each
            for each in self._held.callbacks
            if each not in self.harmless and not isinstance(each, passive)
        ]
        epochs = (self.params or {}).get("epochs")
        own = _Plan(epochs, bool(others), any(map(_acts_on_batches, others)))
        plans = gather_from_active(team.group, own, "the callbacks of fit").values()
        alike = sum(plan.epochs == epochs for plan in plans)
        if alike < team.group.roster.size or alike == 1:
            return
        self._checks = bool(team.wrappers) and team.group.settings.replica_check != "off"
        if any(plan.has_callbacks for plan in plans):
            self._team, self._votes = team, any(plan.has_batch_callbacks for plan in plans)
            if self._votes:
                self._held._async_train = False  # Otherwise the vote would overlap the next batch.
        self.look()

    def look(self) -> None:
        if self._team:
            self._before = self._team.fingerprints()

    def begin_epoch(self) -> None:
        self._is_training = True
        self.look()

    def end_batches(self) -> None:
        """Wait for all ranks once per epoch, so that other callbacks find the models equal."""
        if not self._is_training:
            return
        self._is_training = False
        if self.join:
            self.join()
        elif self._team:
            self._wait(self._team)
        else:
            return
        self._batches = 0
        self.look()

    def on_train_begin(self, logs: Any = None) -> None:
        self._follow()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._follow()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._checks and self._batches == _BATCHES_BEFORE_CHECK + 1:
            self._check_replicas()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._votes:
            self._vote()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._follow()

    def on_train_end(self, logs: Any = None) -> None:
        self._follow()
        self._team, self._votes = None, False

    @backend.in_order
    def _vote(self) -> None:
        assert self._team
        model = self._team.model  # On JAX, `self.model` would move all variables.
        stops = np.array(bool(model.stop_training), np.int32)
        terms = Terms("the end of a batch")
        submit(self._team.group, Kind.ALLREDUCE, stops, IN_PLACE, None, Sum, terms)
        model.stop_training = bool(stops)

    @backend.in_order
    def _wait(self, team: Team) -> None:
        """Join the ranks that have more batches, which would otherwise wait for this one."""
        own = [(each.read_step(), each.averager.policy.skipped_steps) for each in team.wrappers]
        last = joining.join(process_set=team.process_set)
        if any(theirs != own for theirs in gather_objects(team.group, own, "the end of an epoch")):
            team.spread(last)

    @backend.in_order
    def _follow(self) -> None:
        if not (team := self._team):
            return
        model, now = team.model, team.fingerprints()
        stops = bool(getattr(model, "stop_training", False))
        is_replica = bool(team.wrappers) or self.root_rank is not None
        own = _Outcome(stops, getattr(model, "_initial_epoch", None), now, self._before, is_replica)
        everyone = gather_objects(team.group, own, "what the callbacks have done")
        by_rank = dict(zip(team.group.roster.job_ranks, everyone, strict=True))
        ranks = sorted(by_rank, key=lambda rank: rank != self.root_rank)

        model.stop_training = any(each.stops for each in everyone)
        model._initial_epoch = next(filter(None, (by_rank[r].initial_epoch for r in ranks)), None)
        were_equal = all(each.earlier == own.earlier for each in everyone)
        if not were_equal and not any(each.is_replica for each in everyone):
            return  # Each rank trains a model of its own.
        for part in range(len(now)):
            sources = [
                r for r in ranks if by_rank[r].fingerprints[part] != by_rank[r].earlier[part]
            ]
            if sources and any(each.fingerprints[part] != now[part] for each in everyone):
                team.spread_part(part, sources[0])

    @backend.in_order
    def _check_replicas(self) -> None:
        """Compare all trained weights, since an optimizer that is not wrapped checks none."""
        team = Team(self.model, self.local)
        weights, first = team.shared(team.model.trainable_weights), team.wrappers[0]
        params = labelled(map(label_of, weights), backend.read(weights))
        first.averager.policy.check_replicas(team.group, params, first.read_step() or 0, None)


class _Opening(keras_2.EitherCallback):
    def __init__(self, fit: Fit) -> None:
        super().__init__()
        self._fit = fit

    def on_train_begin(self, logs: Any = None) -> None:
        self._fit.begin()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fit.begin_epoch()

    def on_test_begin(self, logs: Any = None) -> None:
        self._fit.end_batches()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fit.end_batches()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.look()


def _acts_on_batches(callback: Any) -> bool:
    plain = keras_2.in_either("callbacks.Callback")
    return any(
        getattr(getattr(callback, hook, None), "__func__", None)
        not in [getattr(each, hook) for each in plain]
        for hook in _BATCH_HOOKS
    )
