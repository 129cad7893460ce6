"""The wrapper that makes an optimizer over arrays data-parallel."""

import numbers
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from ringreduce.core.calls import Kind
from ringreduce.core.checks import whole_number
from ringreduce.core.compression import Compression, Compressor
from ringreduce.core.errors import MismatchError
from ringreduce.core.group import Group
from ringreduce.core.objects import spread_object
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.staging import Arithmetic
from ringreduce.training import joining
from ringreduce.training.averaging import census_detail
from ringreduce.training.broadcasts import check_joinable, has_state, spread_parameters
from ringreduce.training.optimizer import Optimizer
from ringreduce.training.parameters import Arrays, Parameters
from ringreduce.training.state import seal, unseal
from ringreduce.training.updates import UpdatePolicy
from ringreduce.training.window import Window

_KIND = "DistributedOptimizer"
_FRONT_ENDS = {"torch": "torch", "keras": "keras", "tensorflow": "tensorflow", "optax": "jax"}


class DistributedOptimizer:
    """Averages gradients over all ranks, applies them, and counts the updates in one global step.

    `optimizer` is any object with `params`, a dict or a list of arrays, and `step(grads)`.

    Args:
        op: `Average` or `Sum`, over ranks.
        compression: how gradients travel.
        backward_passes_per_step: how many calls of `step` are summed into one update.
        skip_nonfinite: skip an update on all ranks if a gradient on any has a NaN or an infinity.
        process_set: the ranks that train together.
    """

    # So that `opt.lr = 0.01`, which would do nothing, raises. Set it on `opt.optimizer`.
    __slots__ = (
        "__weakref__",
        "_calls",
        "_counter",
        "_number",
        "_optimizer",
        "_passes_per_step",
        "_policy",
        "_process_set",
        "_window",
    )

    def __init__(
        self,
        optimizer: Any,
        *,
        op: ReduceOp = Average,
        compression: Compressor = Compression.none,
        backward_passes_per_step: int = 1,
        skip_nonfinite: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        _check_wrappable(optimizer)
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
        self._process_set = process_set
        self._optimizer = optimizer
        self._passes_per_step = whole_number(
            backward_passes_per_step, "backward_passes_per_step", minimum=1
        )
        self._policy = UpdatePolicy(Arithmetic(op, compression), skip_nonfinite)
        self._window = Window()
        self._calls = 0  # of step(), since the last update
        self._number: int | None = None
        # Our own optimizers hold the step, for their schedules; two copies of it could disagree.
        self._counter = (
            optimizer if isinstance(optimizer, Optimizer) else SimpleNamespace(global_step=0)
        )
        params = Parameters(optimizer.params)
        joining.register(self, f"{params.summary()} {[array.shape for array in params.arrays]}")

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self._optimizer

    @property
    def global_step(self) -> int:
        """The number of updates applied, the same on every rank."""
        return self._counter.global_step

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return self._policy.skipped_steps

    def step(self, grads: Arrays, samples: int | None = None) -> bool:
        """Take this rank's gradients, and return whether an update was applied.

        `grads` has the form of the parameters, and is not changed; None or a missing key means no
        gradient. `samples` is the size of the batch that `grads` is the mean over. With it, uneven
        batches give the gradient that one process would get on all of them joined.
        """
        group = group_of(self._process_set)
        self._numbered(group)
        if self._calls + 1 < self._passes_per_step:
            # Even if it is refused, or this rank's updates would come one call after the others'.
            self._calls += 1
            params = self._parameters()
            self._window = self._add_pass(params, grads, samples, True)
            params.give_back()
            return False
        with group.refusing(Kind.ALLREDUCE):
            params = self._parameters()
            window = self._add_pass(params, grads, samples, False)
            learning_rate = self._learning_rate()
        return self._update(group, params, window, learning_rate)

    def flush(self) -> bool:
        """Apply the passes accumulated so far, if any rank has some. Every rank must call this."""
        group = group_of(self._process_set)
        self._numbered(group)
        with group.refusing(Kind.ALLREDUCE):
            params = self._parameters()
            self._window.check_parameters(params)
            learning_rate = self._learning_rate()
        return self._update(group, params, self._window, learning_rate)

    def join(self, *stateful: Any) -> int:
        """Call this on every rank after its last batch. Returns the last rank to do so.

        Until then this rank serves the others' updates, adding its accumulated passes to the next.
        Then the parameters, the optimizer's state, the global step and each of `stateful` are
        copied from that last rank. Those may be other DistributedOptimizers, dicts or lists of
        arrays, or objects with `state_dict` and `load_state_dict`.
        """
        group = group_of(self._process_set)
        check_joinable(stateful)
        next_update = ""
        if self._window.passes:
            params = self._parameters()
            next_update = census_detail(self._numbered(group), params, self.global_step)
        # Other ranks may be between updates, so accumulated passes wait for their next one.
        last = joining.wait_for_all(group, recall_for=next_update)
        while last is None:
            self.flush()
            last = joining.wait_for_all(group)

        joining.equalize_steps(self._process_set, last)
        for thing in (self, *stateful):
            if isinstance(thing, DistributedOptimizer):
                thing._copy_from(group, last)
            elif has_state(thing):
                _copy_state(group, thing, last)
            else:
                spread_parameters(group, thing, last)
        self.flush()  # passes after which no rank made an update
        return last

    def state_dict(self) -> dict[str, Any]:
        """The step counts and the wrapped optimizer's state, the same on every rank.

        Accumulated passes belong to one rank and are left out: `flush` first to keep them.
        """
        state = seal(_KIND, self.global_step, skipped_steps=self.skipped_steps, optimizer=None)
        if has_state(self._optimizer):
            state["optimizer"] = self._optimizer.state_dict()
        elif (lr := self._learning_rate()) is not None:
            state["lr"] = lr
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore, on this rank, what `state_dict` returned. Accumulated passes are dropped."""
        global_step, skipped, wrapped = unseal(state, _KIND, "skipped_steps", "optimizer")
        skipped = whole_number(skipped, "skipped_steps")
        if (wrapped is not None) != has_state(self._optimizer):
            raise ValueError(
                f"the state was not saved around a {type(self._optimizer).__name__}, or that class "
                "has only one of state_dict and load_state_dict"
            )
        if wrapped is not None:
            self._optimizer.load_state_dict(wrapped)
        elif "lr" in state and self._learning_rate() not in (None, state["lr"]):
            self._optimizer.lr = state["lr"]
        self._set_counts(joining.Counts(global_step, skipped, 0, self._number))
        self._window = Window()

    def _numbered(self, group: Group) -> int:
        self._number = self._number or joining.next_number(group)
        return self._number

    def _counts(self) -> joining.Counts:
        return joining.Counts(self.global_step, self.skipped_steps, self._calls, self._number)

    def _set_counts(self, counts: joining.Counts) -> None:
        self._counter.global_step, skipped_steps, self._calls, self._number = counts
        self._policy.restart(skipped_steps)

    def _copy_from(self, group: Group, source: int) -> None:
        """Unlike loading, this keeps the passes that are accumulating."""
        self._copy_parameters(group, source)
        window = self._window
        counts = spread_object(group, self._counts, source, "global step")
        _copy_state(group, self, source)
        self._set_counts(counts)
        self._window = window

    def _parameters(self) -> Parameters:
        return Parameters(self._optimizer.params)

    def _copy_parameters(self, group: Group, source: int) -> None:
        spread_parameters(group, self._optimizer.params, source)

    def _add_pass(
        self, params: Parameters, grads: Arrays, samples: int | None, kept: bool
    ) -> Window:
        if samples is not None:
            samples = self._policy.checked_samples(samples)
        return self._window.plus(params, params.match(grads), samples, kept=kept)

    def _learning_rate(self) -> float | None:
        if isinstance(self._optimizer, Optimizer):
            return self._optimizer._current_lr()
        lr = getattr(self._optimizer, "lr", None)
        return float(lr) if isinstance(lr, numbers.Real) else None

    def _update(
        self, group: Group, params: Parameters, window: Window, learning_rate: float | None
    ) -> bool:
        step, before = self.global_step, (self._window, self._calls)
        self._window, self._calls = Window(), 0
        try:
            grads = self._policy.gradients(
                group, self._numbered(group), params, window, step, learning_rate
            )
        except MismatchError:
            self._window, self._calls = before  # as on a rank that refused its arguments
            raise
        if grads is not None:
            self._optimizer.step(params.pack(grads))
            self._counter.global_step = step + 1
        params.give_back()
        return grads is not None


def _copy_state(group: Group, thing: Any, source: int) -> None:
    thing.load_state_dict(spread_object(group, thing.state_dict, source, "state"))


def _check_wrappable(optimizer: Any) -> None:
    for kind in type(optimizer).__mro__:
        framework = kind.__module__.partition(".")[0]
        if framework in _FRONT_ENDS:
            missing = (
                ""
                if framework in ("torch", "optax")
                else ", which this version does not include yet"
            )
            raise TypeError(
                "this DistributedOptimizer takes optimizers over NumPy or CuPy arrays. Those of "
                f"{framework} need the one in ringreduce.{_FRONT_ENDS[framework]}{missing}."
            )
    if isinstance(optimizer, DistributedOptimizer):
        raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
    if not hasattr(optimizer, "params") or not callable(getattr(optimizer, "step", None)):
        raise TypeError(
            f"the optimizer needs `params` and `step(grads)`, which {type(optimizer).__name__} "
            "does not have. Try ringreduce.optim.SGD(params, lr=0.1)."
        )
