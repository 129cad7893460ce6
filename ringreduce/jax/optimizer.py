"""The Optax transformation. It hands each step to the shared DistributedOptimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ringreduce.core.arrays import Array, working_dtype
from ringreduce.core.compression import Compression, Compressor
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.process_sets import ProcessSet, global_process_set
from ringreduce.jax.bridge import Tree, in_order, is_inexact, on_host, type_of
from ringreduce.jax.collectives import broadcast
from ringreduce.training.functional import NO_SAMPLES, Functional, Progress


class DistributedState(NamedTuple):
    """Checkpoints hold these fields by name and by position."""

    global_step: jax.Array
    skipped_steps: jax.Array
    # What this rank has accumulated since the last update.
    passes: jax.Array
    samples: jax.Array
    accumulated: dict[str, jax.Array]
    inner_state: optax.OptState


class DistributedOptimizer(optax.GradientTransformationExtraArgs):  # type: ignore[misc]
    """Averages gradients over all ranks before `optimizer` sees them, and counts the updates.

    `update(grads, state, params=None, samples=None)` works inside and outside `jit`. Where no
    update is due, it returns zeros and leaves the wrapped optimizer's state alone. The options are
    those of `ringreduce.DistributedOptimizer`.
    """

    _wrapper: "_Wrapper"

    def __new__(
        cls,
        optimizer: optax.GradientTransformation,
        *,
        op: ReduceOp = Average,
        compression: Compressor = Compression.none,
        backward_passes_per_step: int = 1,
        skip_nonfinite: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> "DistributedOptimizer":
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"the optimizer must be an Optax transformation, such as optax.adam(1e-3), not "
                f"{type(optimizer).__name__}"
            )
        shared = Functional(
            op=op,
            compression=compression,
            backward_passes_per_step=backward_passes_per_step,
            skip_nonfinite=skip_nonfinite,
            process_set=process_set,
        )
        wrapper = _Wrapper(optax.with_extra_args_support(optimizer), shared)
        self: DistributedOptimizer = super().__new__(cls, wrapper.init, wrapper.update)
        self._wrapper = wrapper
        return self

    def flush(self, state: DistributedState, params: Tree) -> tuple[Tree, DistributedState]:
        """Like `update`, for the passes accumulated so far. Every rank must call this."""
        return self._wrapper.advance(None, state, params, None, {})

    @in_order
    def join(self, params: Tree, state: DistributedState, *others: Tree) -> tuple[Tree, ...]:
        """Call this on every rank after its last batch, outside `jit`. It serves the others'
        updates until they have too, and returns the last rank's params, state and `others`."""
        return self._wrapper.join(params, state, others)


def broadcast_optimizer_state(
    state: DistributedState, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> DistributedState:
    """Return `root_rank`'s state, with its global step and without its accumulated passes."""
    if isinstance(state, DistributedState):
        state = state._replace(passes=jnp.zeros_like(state.passes))
    received: DistributedState = broadcast(state, root_rank, process_set=process_set)
    return received


class _Wrapper:
    def __init__(self, inner: optax.GradientTransformationExtraArgs, shared: Functional) -> None:
        self._inner = inner
        self._shared = shared

    def init(self, params: Tree) -> DistributedState:
        trained = _trained(params) if self._shared.accumulates else {}
        sums = {key: jnp.zeros_like(p, working_dtype(p.dtype)) for key, p in trained.items()}
        counts = (jnp.array(count, jnp.int32) for count in (0, 0, 0, NO_SAMPLES))
        return DistributedState._make([*counts, sums, self._inner.init(params)])

    def update(
        self,
        grads: Tree,
        state: DistributedState,
        params: Tree = None,
        *,
        samples: Any = None,
        **extra: Any,
    ) -> tuple[Tree, DistributedState]:
        return self.advance(grads, state, params, samples, extra)

    def advance(
        self,
        grads: Tree,
        state: DistributedState,
        params: Tree,
        samples: Any,
        extra: dict[str, Any],
    ) -> tuple[Tree, DistributedState]:
        """Without `grads`, a flush."""
        if not isinstance(state, DistributedState):
            raise TypeError("the state must come from this DistributedOptimizer's init or update")
        model, progress = params if grads is None else grads, Progress(*state[:-1])
        own = None if grads is None else _trained(grads)
        types = (type_of((), bool), _trained(model), progress)
        applied, combined, progress = on_host(
            self._shared.step,
            jax.tree.map(lambda each: type_of(each.shape, each.dtype), types),
            None if params is None else _trained(params),
            own,
            progress,
            samples,
        )

        def apply() -> Tree:
            return self._inner.update(_with(model, combined), state.inner_state, params, **extra)

        def skip() -> Tree:
            updates, inner = jax.eval_shape(apply)
            kept = jax.tree.map(
                lambda old, new: jnp.asarray(old, new.dtype), state.inner_state, inner
            )
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), updates), kept

        if isinstance(applied, jax.core.Tracer):
            updates, inner_state = jax.lax.cond(applied, apply, skip)
        else:  # cond would compile both branches at every call
            updates, inner_state = apply() if applied else skip()
        return updates, DistributedState._make([*progress, inner_state])

    def join(
        self, params: Tree, state: DistributedState, others: tuple[Tree, ...]
    ) -> tuple[Tree, ...]:
        def apply(grads: dict[str, Array], held: Tree) -> Tree:
            params, inner_state, others = held
            updates, inner_state = self._inner.update(_with(params, grads), inner_state, params)
            return optax.apply_updates(params, updates), inner_state, others

        held = jax.tree.map(np.asarray, (params, state.inner_state, others))
        progress = jax.tree.map(np.asarray, Progress(*state[:-1]))
        held, progress = self._shared.join(
            held, lambda each: _trained(each[0], np), apply, progress
        )
        (params, inner_state, others), progress = jax.tree.map(jnp.asarray, (held, progress))
        return params, DistributedState._make([*progress, inner_state]), *others


def _trained(tree: Tree, module: Any = jnp) -> dict[str, Any]:
    """The leaves that can have gradients, by their paths."""
    named = ((jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))
    return {name: module.asarray(leaf) for name, leaf in named if is_inexact(leaf)}


def _with(tree: Tree, leaves: dict[str, Any]) -> Tree:
    """The inverse of `_trained`. Other leaves get zeros."""

    def leaf_at(path: Any, old: Any) -> Any:
        name = jax.tree_util.keystr(path)
        return leaves[name] if name in leaves else np.zeros(np.shape(old), old.dtype)

    return jax.tree.map_with_path(leaf_at, tree)
