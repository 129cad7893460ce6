"""The wrapper that makes an optimizer over arrays data-parallel."""

import numbers
from collections.abc import Mapping
from typing import Any

from ringreduce.core.checks import whole_number
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.ops import Adasum, Average, ReduceOp
from ringreduce.core.tensors.arrays import front_end_of, is_float
from ringreduce.core.tensors.compression import Compression, Compressor
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.training.adasum import combining_changes, refuse_with_adasum
from ringreduce.training.averager import Averager, AveragerOptions, Replica
from ringreduce.training.broadcasts import ArraysInPlace, check_joinable, has_state
from ringreduce.training.gradients.parameters import Arrays, Parameters
from ringreduce.training.gradients.window import Window
from ringreduce.training.optimizer import Optimizer, OptimizerPart
from ringreduce.training.relaxed.on_arrays import ArrayMember
from ringreduce.training.relaxed.rule import checked_rule
from ringreduce.training.shards.on_arrays import ArrayShards
from ringreduce.training.shards.shards import refuse_with_shards
from ringreduce.training.state import seal, unseal
from ringreduce.training.stateful import Part, TrainingState
from ringreduce.training.updates import Update

_KIND = "DistributedOptimizer"


class DistributedOptimizer:
    """Averages gradients over all ranks, applies them, and counts the updates in one global step.

    `optimizer` is any object with `params`, a dict or a list of arrays, and `step(grads)`.

    Ranks compare their learning rates at every update. They compare checksums of their parameters
    before updates 1, 2, 4 ... 64 after a start, a load or a broadcast, and then before every 100th.
    If their first gradients are equal to the last bit, a notice says that they probably read the
    same data; dropout with different seeds hides that fault.

    The 100th skipped update in a row raises. Under `Adasum` each rank's wrapped optimizer follows
    its own gradients, so their states differ.

    Args:
        op: `Average` or `Sum` of the gradients, or `Adasum` of the changes that they make.
        compression: how gradients travel.
        backward_passes_per_step: how many calls of `step` are summed into one update.
        skip_nonfinite: skip an update on all ranks if a gradient on any has a NaN or an infinity.
        process_set: the ranks that train together.
        replicas_to_aggregate: make an update as soon as this many ranks have a gradient ready.
            Below the number of ranks, every rank must make the optimizer at the same point.
        max_staleness: drop a gradient that was computed more than this many global steps ago.
        sharded: have each rank keep and update only its share of the optimizer's state.
    """

    # With slots, `opt.lr = 0.01` raises instead of doing nothing. Set it on `opt.optimizer`.
    __slots__ = ("__weakref__", "_averager", "_optimizer", "_relaxed", "_shards")

    def __init__(
        self,
        optimizer: Any,
        *,
        op: ReduceOp = Average,
        compression: Compressor = Compression.none,
        backward_passes_per_step: int = 1,
        skip_nonfinite: bool = False,
        process_set: ProcessSet = global_process_set,
        replicas_to_aggregate: int | None = None,
        max_staleness: int = 0,
        sharded: bool = False,
    ) -> None:
        _check_wrappable(optimizer)
        how = Arithmetic(op, compression)
        options = AveragerOptions(how, backward_passes_per_step, skip_nonfinite, process_set)
        rule = checked_rule(replicas_to_aggregate, max_staleness, process_set)
        refuse_with_adasum(op, sharded=sharded, replicas_to_aggregate=rule)
        refuse_with_shards(sharded, rule)
        params = Parameters(optimizer.params)
        self._shards = ArrayShards(optimizer, process_set) if sharded else None
        self._optimizer = optimizer
        self._averager = Averager(
            f"{params.summary()} {[array.shape for array in params.arrays]}",
            options,
            # Our own optimizers hold the step, for their schedules; two copies could disagree.
            counter=optimizer if isinstance(optimizer, Optimizer) else None,
        )
        self._relaxed = rule and ArrayMember(optimizer, _learning_rate, self._averager, rule)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in {"_shards": None, **state[1]}.items():  # Older pickles lack it.
            setattr(self, name, value)

    @property
    def optimizer(self) -> Any:
        """The wrapped optimizer."""
        return self._optimizer

    @property
    def global_step(self) -> int:
        """The number of updates applied. Only `replicas_to_aggregate` lets a rank lag."""
        return self._averager.global_step

    @property
    def skipped_steps(self) -> int:
        """The number of updates skipped for non-finite gradients."""
        return self._averager.policy.skipped_steps

    @property
    def dropped_gradients(self) -> int:
        """The number of gradients, from all ranks, that were too stale for this optimizer."""
        return self._relaxed.dropped_gradients if self._relaxed else 0

    def step(self, grads: Arrays, samples: int | None = None) -> bool:
        """Take this rank's gradients, and return whether an update was applied.

        `grads` has the form of the parameters, and is not changed; None or a missing key means no
        gradient. `samples` is the size of the batch that `grads` is the mean over. With it, uneven
        batches give the gradient that one process would get on all of them joined.

        Without `samples`, a rank's passes are summed and the ranks are averaged. Pass it on all
        ranks or on none; `Sum` refuses it, and an empty batch has 0. Each gradient is converted to
        its parameter's dtype. A missing one counts as zeros, and a parameter with none on any rank
        is left alone. If no parameter has one, there is no update.

        Ranks that are at different global steps, or have different parameters, get a
        `MismatchError`. A call that would end an update counts for nothing if it raises on any
        rank. A refused call that would only accumulate keeps its place, with no gradient.
        """
        if self._relaxed:
            window = self._averager.gather(self._look, grads, samples)
            return window is not None and self._relaxed.step(window)
        return self._apply(self._averager.step(self._look, grads, samples))

    def flush(self) -> bool:
        """Apply the passes accumulated so far, if any rank has some. Every rank must call this.

        With `replicas_to_aggregate`, it also brings all ranks to the same global step.
        """
        if self._relaxed:
            return self._relaxed.flush(self._averager.take_window())
        return self._apply(self._averager.flush(self._look))

    def join(self, *stateful: Any) -> int:
        """Call this on every rank after its last batch. Returns the last rank to do so.

        Until then this rank serves the others' updates, adding its accumulated passes to the next.
        Then the parameters, the optimizer's state, the global step and each of `stateful` are
        copied from that last rank. Those may be other DistributedOptimizers, dicts or lists of
        arrays, or objects with `state_dict` and `load_state_dict`.
        """
        state = TrainingState(part for thing in (self, *stateful) for part in parts_of(thing))
        if self._relaxed:
            self._relaxed.leave(self._averager.take_window())
        return self._averager.join(self._look, self.flush, state)

    def state_dict(self) -> dict[str, Any]:
        """The step counts and the wrapped optimizer's state, the same on every rank.

        Accumulated passes belong to one rank and are left out: `flush` first to keep them.

        So are the parameters, and an `lr` that is a function. The state is a plain dict in host
        memory, with `format` (1), `kind`, `global_step`, `skipped_steps` and `optimizer`. That last
        is the wrapped optimizer's state or, if it has no `state_dict`, None, with a numeric `lr`
        beside it. The state of `SGD` and `Adam` has `options`, and `slots` with `velocity`, or
        `updates`, `mean` and `mean_square`, for each parameter's key.
        """
        state = self._sealed(None)
        if has_state(self._optimizer):
            state["optimizer"] = self._optimizer.state_dict()
        elif (lr := _learning_rate(self._optimizer)) is not None:
            state["lr"] = lr
        return state

    def consolidate_state_dict(self) -> dict[str, Any]:
        """Return `state_dict()` with all shards in it. Every rank calls this, and gets it.

        It loads on any number of ranks, and into an optimizer that is not sharded.
        """
        if self._shards:
            self._shards.consolidate()
        return self.state_dict()

    def _sealed(self, wrapped: Any) -> dict[str, Any]:
        return seal(_KIND, self.global_step, skipped_steps=self.skipped_steps, optimizer=wrapped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore, on this rank, what `state_dict` returned. Accumulated passes are dropped."""
        if self._relaxed:
            self._relaxed.check_at_rest()
        global_step, skipped, wrapped = unseal(state, _KIND, "skipped_steps", "optimizer")
        skipped = whole_number(skipped, "skipped_steps")
        if (wrapped is not None) != has_state(self._optimizer):
            raise ValueError(
                f"the state was not saved around a {type(self._optimizer).__name__}, or that class "
                "has only one of state_dict and load_state_dict"
            )
        if wrapped is not None:
            self._optimizer.load_state_dict(wrapped)
        else:
            self._set_learning_rate(state.get("lr"))
        self._averager.restart(global_step, skipped, Window())
        self._averager.policy.restart(skipped)

    def _parts(self) -> list[Part]:
        """Unlike loading a state, writing these keeps the passes that are accumulating."""
        inner = self._optimizer
        rate = Part(lambda: _learning_rate(inner), self._set_learning_rate)
        own = parts_of(inner) if has_state(inner) else [rate]
        own = [self._shards.part()] if self._shards else own
        return [ArraysInPlace(lambda: inner.params), self._averager.counts_part(), *own]

    def _broadcast_state(self, group: Group, root_rank: int) -> None:
        for part in self._parts()[1:]:
            part.sync(group, root_rank)
        self._averager.take_window()

    def _look(self) -> Replica:
        return Replica(Parameters(self._optimizer.params), _learning_rate(self._optimizer))

    def _set_learning_rate(self, lr: float | None) -> None:
        if lr is not None and _learning_rate(self._optimizer) not in (None, lr):
            self._optimizer.lr = lr

    def _apply(self, update: Update | None) -> bool:
        if update is None:
            return False
        how = self._averager.policy.how
        if self._shards:
            self._shards.step(update)
        elif how.op is Adasum:
            trained = [each for each in update.params.arrays if is_float(each.dtype)]
            with combining_changes(self._averager.group, trained, how):
                self._optimizer.step(update.params.pack(update.grads))
        else:
            self._optimizer.step(update.params.pack(update.grads))
        self._averager.count(update)
        return True


def _learning_rate(optimizer: Any) -> float | None:
    if isinstance(optimizer, Optimizer):
        return optimizer._current_lr()
    lr = getattr(optimizer, "lr", None)
    return float(lr) if isinstance(lr, numbers.Real) else None


def parts_of(thing: Any) -> list[Part]:
    if isinstance(thing, DistributedOptimizer):
        return thing._parts()
    check_joinable(thing)
    if getattr(type(thing), "state_dict", None) is Optimizer.state_dict:
        return [OptimizerPart(thing)]
    if has_state(thing):
        return [Part(thing.state_dict, thing.load_state_dict)]
    return [ArraysInPlace(lambda: thing)]


def _check_wrappable(optimizer: Any) -> None:
    if front_end := front_end_of(optimizer):
        raise TypeError(
            "this DistributedOptimizer takes optimizers over NumPy or CuPy arrays. For yours, use "
            f"the one in {front_end}."
        )
    if isinstance(optimizer, DistributedOptimizer):
        raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
    if not hasattr(optimizer, "params") or not callable(getattr(optimizer, "step", None)):
        raise TypeError(
            f"the optimizer needs `params` and `step(grads)`, which {type(optimizer).__name__} "
            "does not have. Try ringreduce.optim.SGD(params, lr=0.1)."
        )
