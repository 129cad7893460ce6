"""Averaging for frameworks such as JAX, which pass state as values and apply updates themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import to_host
from ringreduce.training.averager import Averager, AveragerOptions, Replica, count_in
from ringreduce.training.gradients.parameters import Parameters
from ringreduce.training.gradients.window import Window
from ringreduce.training.stateful import Part, TrainingState

NO_SAMPLES = -1

Named = dict[str, Array]


class Progress(NamedTuple):
    global_step: Any
    skipped_steps: Any
    passes: Any
    samples: Any
    accumulated: Named  # It is ignored while `passes` is 0.


class Functional:
    def __init__(self, options: AveragerOptions) -> None:
        self.averager = Averager("functional", options)
        self._resumed_at = 0

    def step(
        self,
        params: Named | None,
        grads: Named | None,
        progress: Progress,
        samples: Any,
        learning_rates: list[Array],
    ) -> tuple[Any, Named, Progress]:
        """Step, or flush if `grads` is None. Returns (update is due, gradients, new progress)."""
        unused = params if grads is None else grads
        assert unused is not None

        def look() -> Replica:
            rates = [to_host(rate).tolist() for rate in learning_rates]
            like = Parameters(unused if params is None else params, written=False)
            return Replica(like, rates[0] if len(rates) == 1 else rates, params is not None)

        self._resume(progress)
        if grads is None:
            update = self.averager.flush(look)
        else:
            update = self.averager.step(look, grads, count_in(samples))
        if update is None:
            return np.False_, unused, self._progress(progress)
        self.averager.count(update)
        combined: Any = update.params.pack(update.grads)
        # With Adasum these are this rank's own, and in a flush it may have none.
        combined = {
            k: combined[k] if k in combined else np.zeros_like(v) for k, v in unused.items()
        }
        result = {key: combined[key].astype(each.dtype, copy=False) for key, each in unused.items()}
        return np.True_, result, self._progress(progress)

    def join(
        self, params: Named, progress: Progress, flush: Callable[[], object], own: Part
    ) -> int:
        self._resume(progress)
        self.averager.reached = (int(progress.global_step), int(progress.skipped_steps))
        return self.averager.join(
            lambda: Replica(Parameters(params, False)), flush, TrainingState([own])
        )

    def _resume(self, progress: Progress) -> None:
        step, skipped, passes, samples = map(int, progress[:4])
        keys: list[Any] = sorted(progress.accumulated)
        sums = tuple(map(progress.accumulated.get, keys)) if samples != 0 else ()
        window = Window(sums, passes, None if samples == NO_SAMPLES else samples, keys)
        # An accumulating wrapper discards most updates, so the same step comes again. Treating that
        # as a loaded state would restart the schedule of replica checks.
        if step == self._resumed_at:
            self.averager.counter.global_step = step
        self._resumed_at = step
        self.averager.restart(step, skipped, window if passes else Window())

    def _progress(self, before: Progress) -> Progress:
        averager, window = self.averager, self.averager.window
        samples = NO_SAMPLES if window.samples is None else window.samples
        counts = (averager.global_step, averager.policy.skipped_steps, window.passes, samples)
        sums = dict(zip(window.keys or (), window.grads, strict=False))
        kept = {
            key: old if sums.get(key) is None else sums[key]
            for key, old in before.accumulated.items()
        }
        return Progress._make([*map(np.int32, counts), kept])
