"""Averaging for frameworks that keep their state in variables, and apply updates themselves.

A variable is known by its *place*, its index in the optimizer, since generated names can differ
between ranks. The framework holds the global step, and accumulated passes are kept here.
"""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ringreduce.core.groups.group import Group
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import to_host
from ringreduce.training import joining
from ringreduce.training.averager import Averager, AveragerOptions, Replica, count_in
from ringreduce.training.checks.nonfinite import is_finite
from ringreduce.training.checks.taped import TapedPass
from ringreduce.training.gradients.parameters import Parameters, stand_in
from ringreduce.training.gradients.rows import Gradient, values_of
from ringreduce.training.gradients.window import Window, scaled
from ringreduce.training.stateful import Part, TrainingState
from ringreduce.training.updates import Update

Gradients = dict[int, Gradient]  # by place


class Spec(NamedTuple):
    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    local: bool = False  # Each rank has its own, so it is not averaged.


class Verdict(NamedTuple):
    grads: Gradients  # The caller applies these, if there are any.
    check_replicas: bool = False  # The caller must call `compare` before it applies them.


class StepStore(Protocol):
    """Reaches the framework's global step from outside any compiled function."""

    def read_step(self) -> int | None: ...
    def write_step(self, global_step: int) -> None: ...


class _Key(str):
    """A key that sorts and compares by its number, but shows its label in messages."""

    label: str

    def __new__(cls, number: int, label: str) -> "_Key":
        key = super().__new__(cls, f"{number:09}")
        key.label = label
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        return _Key, (int(self), self.label)

    def __repr__(self) -> str:
        return repr(self.label)


# This one entry stands for all local variables, so every rank learns if one is not finite.
_LOCALS = _Key(-1, "a local variable")


def labelled(labels: Iterable[str], values: Sequence[Array]) -> Parameters:
    keys = itertools.starmap(_Key, enumerate(labels))
    return Parameters(dict(zip(keys, values, strict=True)), written=False)


class _OwnPart(Part):
    def sync(self, group: Group, root_rank: int) -> None:
        """Each rank keeps its own."""


def _comparable(rate: Any) -> object:
    """Round the rate to 32 bits, which is all that a compiled function keeps of a Python number."""
    if rate is None:
        return None
    rates = [float(str(each)) for each in to_host(rate).astype(np.float32).flat]
    return rates[0] if len(rates) == 1 else rates


class VariableAverager(Averager):
    def __init__(
        self,
        model: str,
        options: AveragerOptions,
        store: StepStore,
        scale_local: bool,
        name: str | None,
    ) -> None:
        # Scripts broadcast only after the first batch, which creates the variables.
        super().__init__(model, options, name=name, grace=1)
        self._store = store
        self._loss_is_scaled = False
        self._scale_local = scale_local
        self._local_window = Window()
        self._specs: list[Spec] = []
        self._keys: dict[int, _Key] = {}  # by place, of the variables that are averaged

    def describe(self, specs: list[Spec]) -> None:
        if specs != self._specs:
            shared = [place for place, spec in enumerate(specs) if not spec.local]
            keys = {place: _Key(number, specs[place].label) for number, place in enumerate(shared)}
            self._specs, self._keys = specs, keys

    def expect_loss_scale(self, is_scaled: bool) -> None:
        """Under a loss scale, an overflow skips the update and returns NaN to lower the scale."""
        self._loss_is_scaled = is_scaled
        self.policy.skip_nonfinite = is_scaled or self.options.skip_nonfinite
        self.policy.skip_level = logging.INFO if is_scaled else logging.WARNING

    def always_updates(self, samples: Any) -> bool:
        """Is every pass sure to end in an update?"""
        return (
            self.options.passes_per_step == 1 and not self.policy.skip_nonfinite and samples is None
        )

    def take(
        self,
        grads: Gradients,
        global_step: Any,
        rate: Any,
        samples: Any,
        averaged: Collection[int] = (),
    ) -> Verdict:
        """Take one pass. `averaged` has the places whose gradients came from a distributed tape."""
        self.start_at(global_step)
        count = count_in(samples)
        shared, is_averaged = self._shared_part(grads, count, averaged)
        local = self._with_local_pass(grads, count, averaged)
        if self._watches_locals():
            fine = all(map(is_finite, local.grads))
            shared[_LOCALS] = np.array(0 if fine else np.nan, np.float32)
        skipped = self.policy.skipped_steps
        update = self.step(lambda: self._replica(grads, rate), shared, count, is_averaged)
        return self._verdict(update, skipped, local, grads)

    def drain(self, values: Sequence[Array], rate: Any) -> Verdict:
        """Collective. Flushes the accumulated passes, given the values of all variables."""
        self.start_at(self._store.read_step())
        known, skipped = dict(enumerate(values)), self.policy.skipped_steps
        update = self.flush(lambda: self._replica(known, rate))
        return self._verdict(update, skipped, self._local_window, known)

    def compare(self, values: Sequence[Array], rate: Any) -> None:
        """Collective. Call this for a verdict that has `check_replicas` set."""
        shared = {key: values[place] for place, key in self._keys.items()}
        params = Parameters(shared, written=False)
        self.compare_replicas(params, self.global_step - 1, _comparable(rate))

    def serve(self, flush: Callable[[], object], state: TrainingState) -> int:
        """Call `join`, starting from the framework's global step."""
        self.start_at(self._store.read_step())
        return self.join(lambda: self._replica({}, None), flush, state)

    def passes_part(self) -> Part:
        def write(windows: tuple[Window, Window]) -> None:
            self.window, self._local_window = windows

        return _OwnPart(lambda: (self.window, self._local_window), write)

    def start_at(self, global_step: Any) -> None:
        if global_step is None:
            return
        # Only a lower step proves a load, since optimizers that share a step also raise it.
        if int(global_step) < self.global_step:
            self.policy.schedule.restart()
        self.counter.global_step = int(global_step)

    def _shared_part(
        self, grads: Gradients, samples: Any, averaged: Collection[int]
    ) -> tuple[dict[_Key, Gradient], bool]:
        """Return the gradients to average, and whether a tape has averaged all of them already."""
        shared = {key: grads[place] for place, key in self._keys.items() if place in grads}
        if not averaged:
            return shared, False
        keys = {self._keys[place] for place in averaged if place in self._keys}
        taped = TapedPass(self.group, shared, keys, self._name)
        if taped.combined and samples is not None:
            raise ValueError(
                "samples cannot weight gradients that have been averaged already. Use a plain "
                "GradientTape, or minimize in place of compute_gradients."
            )
        return taped.contribution(self.policy.how.op, self.options.passes_per_step == 1)

    def _watches_locals(self) -> bool:
        return self.policy.skip_nonfinite and len(self._keys) < len(self._specs)

    def _stand_ins(self, places: Collection[int], known: Mapping[int, Gradient]) -> list[Array]:
        """Return arrays shaped like these variables, on the devices of the `known` gradients."""
        neighbour = next(map(values_of, known.values()), None)

        def like(place: int) -> Array:
            _, shape, dtype, _ = self._specs[place]
            array = values_of(known[place]) if place in known else neighbour
            if array is not None and array.shape == shape and array.dtype == dtype:
                return array
            return stand_in(shape, dtype, array)

        return list(map(like, places))

    def _replica(self, known: Mapping[int, Gradient], rate: Any) -> Replica:
        params = dict(zip(self._keys.values(), self._stand_ins(self._keys, known), strict=True))
        if self._watches_locals():
            params[_LOCALS] = np.zeros((), np.float32)
        return Replica(Parameters(params, written=False), _comparable(rate), has_values=False)

    def _locals(self, known: Mapping[int, Gradient]) -> Parameters:
        places = [place for place in range(len(self._specs)) if place not in self._keys]
        return Parameters(dict(zip(places, self._stand_ins(places, known), strict=True)), False)

    def _with_local_pass(self, grads: Gradients, samples: Any, averaged: Collection[int]) -> Window:
        if len(self._keys) == len(self._specs):
            return Window()
        share = 1 / self.group.roster.size if self._scale_local else 1
        params = self._locals(grads)
        own = [
            scaled(grads[place], 1 if place in averaged else share) if place in grads else None
            for place in params.keys
        ]
        return self._local_window.plus(params, own, samples, kept=False)

    def _verdict(
        self, update: Update | None, skipped: int, local: Window, known: Mapping[int, Gradient]
    ) -> Verdict:
        self._local_window = local if self.window.passes else Window()
        if update is None:
            if self._loss_is_scaled and self.policy.skipped_steps > skipped:
                return Verdict({p: scaled(g, np.nan).astype(g.dtype) for p, g in known.items()})
            return Verdict({})
        self.count(update)
        combined: Any = update.params.pack(update.grads)
        grads = {place: combined[key] for place, key in self._keys.items() if key in combined}
        if local.passes:
            params = self._locals(known)
            local = local.mean() if self.options.mean_of_passes else local
            grads.update(params.pack(params.in_own_dtypes(local.grads)))
        return Verdict(grads, check_replicas=update.check_replicas)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        # Horovod's reset callbacks may train on one batch, before the state is broadcast.
        self._local_window, self.grace = Window(), 1

    def _counts(self) -> joining.Counts:
        self.start_at(self._store.read_step())
        return super()._counts()

    def _set_counts(self, counts: joining.Counts) -> None:
        super()._set_counts(counts)
        self._store.write_step(counts.global_step)
