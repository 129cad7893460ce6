"""The DistributedOptimizer for frameworks that keep all state in values, and apply updates
themselves. Each call starts from the progress that it is given, and returns the new one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ringreduce.core.arrays import Array
from ringreduce.training.distributed_optimizer import DistributedOptimizer
from ringreduce.training.parameters import Parameters
from ringreduce.training.window import Window

NO_SAMPLES = -1

Named = dict[str, Array]


class Progress(NamedTuple):
    global_step: Any
    skipped_steps: Any
    passes: Any
    samples: Any
    accumulated: Named  # meaningless while there are no passes


class _Model:
    """Stands in for the wrapped optimizer. `held` is whatever the framework needs to update."""

    def __init__(self) -> None:
        self._let_go()

    def _let_go(self) -> None:
        self.held: Any = None
        self._params_of: Callable[[Any], Named] = lambda _: {}

    @contextmanager
    def holding(
        self, held: Any, params_of: Callable[[Any], Named], apply: Callable[[Named, Any], Any]
    ) -> Iterator[None]:
        """The arrays may be the framework's, and valid only during one call."""
        self.held, self._params_of, self._apply = held, params_of, apply
        try:
            yield
        finally:
            self._let_go()
            del self._apply

    @property
    def params(self) -> Named:
        return self._params_of(self.held)

    def step(self, grads: Named) -> None:
        self.held = self._apply(grads, self.held)

    def state_dict(self) -> Any:
        return self.held

    def load_state_dict(self, held: Any) -> None:
        self.held = held


class _Shared(DistributedOptimizer):
    """Reads parameters that it may not write, and can be put at any point of its progress."""

    def _parameters(self) -> Parameters:
        return Parameters(self.optimizer.params, written=False)

    def _copy_parameters(self, *_: Any) -> None:
        """They come with the state."""

    def resume(self, progress: Progress) -> None:
        step, skipped, passes, samples = map(int, progress[:4])
        if (step, skipped, passes) != self._counts()[:3]:  # restored, or broadcast
            self._set_counts(
                self._counts()._replace(global_step=step, skipped_steps=skipped, calls=passes)
            )
        keys: list[Any] = sorted(progress.accumulated)
        sums = tuple(map(progress.accumulated.get, keys))
        weight = None if samples == NO_SAMPLES else samples
        self._window = (
            Window(sums if weight != 0 else (), passes, weight, keys) if passes else Window()
        )

    def progress(self, before: Progress) -> Progress:
        window = self._window
        samples = NO_SAMPLES if window.samples is None else window.samples
        counts = map(np.int32, (self.global_step, self.skipped_steps, window.passes, samples))
        sums = dict(zip(window.keys or (), window.grads, strict=False))
        kept = {
            key: old if sums.get(key) is None else sums[key]
            for key, old in before.accumulated.items()
        }
        return Progress._make([*counts, kept])


class Functional:
    def __init__(self, **options: Any) -> None:
        self._model = _Model()
        self._shared = _Shared(self._model, **options)
        self.accumulates = bool(options["backward_passes_per_step"] > 1)

    def step(
        self, params: Named | None, grads: Named | None, progress: Progress, samples: Any
    ) -> tuple[Any, Named, Progress]:
        """Without `grads`, a flush. Returns whether an update is due, and its gradients."""
        if params is None:  # then there is nothing for the replica check to compare
            assert grads is not None
            params = {
                key: np.broadcast_to(np.zeros((), g.dtype), g.shape) for key, g in grads.items()
            }
        known, unused = params, params if grads is None else grads
        with self._model.holding(unused, lambda _: known, lambda combined, _: combined):
            self._shared.resume(progress)
            count = None if samples is None else samples[()]
            applied = self._shared.flush() if grads is None else self._shared.step(grads, count)
            combined = self._model.held
            result = {
                key: combined[key].astype(each.dtype, copy=False) for key, each in unused.items()
            }
            return np.bool_(applied), result, self._shared.progress(progress)

    def join(
        self,
        held: Any,
        params_of: Callable[[Any], Named],
        apply: Callable[[Named, Any], Any],
        progress: Progress,
    ) -> tuple[Any, Progress]:
        """Returns the last rank's `held`, after `apply` has made any update that is left over."""
        with self._model.holding(held, params_of, apply):
            self._shared.resume(progress)
            self._shared.join()
            return self._model.held, self._shared.progress(progress)
