"""The Optax transformation. It hands each step to the shared DistributedOptimizer."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ringreduce.core.groups.process_sets import ProcessSet, global_process_set
from ringreduce.core.notices import logger
from ringreduce.core.ops import Adasum, Average, ReduceOp
from ringreduce.core.tensors.arrays import working_dtype
from ringreduce.core.tensors.compression import Compression, Compressor
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.jax.bridge import (
    Tree,
    array_of,
    either,
    in_order,
    in_python,
    is_inexact,
    is_key,
    is_traced,
    type_of,
    types_of,
)
from ringreduce.jax.collectives import allreduce, broadcast_parameters
from ringreduce.training.averager import AveragerOptions
from ringreduce.training.functional import NO_SAMPLES, Functional, Progress
from ringreduce.training.relaxed.rule import refuse_rule
from ringreduce.training.stateful import Part

_LEARNING_RATE = ".hyperparams['learning_rate']"


class DistributedState(NamedTuple):
    """Checkpoints hold these fields by name and by position.

    `inner_state` is the wrapped optimizer's. `passes`, `samples` and `accumulated` are what this
    rank has accumulated since the last update.
    """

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
    as for `ringreduce.DistributedOptimizer`, but the last two are refused.

    Without `params`, replicas are not compared, and the check sees a learning rate only under
    `optax.inject_hyperparams`. Make one for each model. `params` must have the structure of
    `grads`, which rules out `optax.lookahead`.

    Other keywords reach the wrapped optimizer without being averaged. So for `optax.lbfgs` or
    `reduce_on_plateau`, take them from a loss that `allreduce` has averaged. Optax's wrappers
    belong inside this one. Around it, they behave so:

    - `MultiSteps` communicates at every batch, and weights a whole update by its last batch's
      `samples`. Give the outer state to `join`, which drops what a rank has accumulated at an
      earlier batch than the last rank's, with a notice.
    - `apply_if_finite` and `should_skip_update_fn` skip our call on one rank only, and get a
      notice. `skip_nonfinite=True` can replace them, but not under a `MultiSteps`.
    - With `apply_every` earlier in a chain, `join` drops what a rank has accumulated there, and
      cannot tell. Use `backward_passes_per_step`.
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
        replicas_to_aggregate: None = None,
        max_staleness: int = 0,
    ) -> "DistributedOptimizer":
        if isinstance(optimizer, DistributedOptimizer):
            raise TypeError("the optimizer is already a DistributedOptimizer. Wrap it only once.")
        if isinstance(optimizer, optax.MultiSteps):
            optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise TypeError(
                f"the optimizer must be an Optax transformation, such as optax.adam(1e-3), not "
                f"{type(optimizer).__name__}"
            )
        refuse_rule(replicas_to_aggregate, max_staleness, "JAX")
        how = Arithmetic(op, compression)
        options = AveragerOptions(how, backward_passes_per_step, skip_nonfinite, process_set)
        wrapper = _Wrapper(optax.with_extra_args_support(optimizer), Functional(options))
        self: DistributedOptimizer = super().__new__(cls, wrapper.init, wrapper.update)
        self._wrapper = wrapper
        return self

    def flush(
        self, state: DistributedState, params: Tree, **extra: Any
    ) -> tuple[Tree, DistributedState]:
        """Like `update`, for the passes accumulated so far. Every rank must call this."""
        return self._wrapper.advance(None, state, params, None, extra)

    @in_order
    def join(
        self, params: Tree, state: DistributedState, *others: Tree, **extra: Any
    ) -> tuple[Tree, ...]:
        """Call this on every rank after its last batch, outside `jit`. It serves the others'
        updates until they have too, and returns the last rank's params, state and `others`.
        `state` may be that of a transformation around this one."""
        return self._wrapper.join(params, state, others, extra)


def broadcast_optimizer_state(
    state: DistributedState, root_rank: int = 0, *, process_set: ProcessSet = global_process_set
) -> DistributedState:
    """Return `root_rank`'s state, with its global step and without its accumulated passes."""

    def without_passes(part: Tree) -> Tree:
        if _is_ours(part):
            return part._replace(passes=jnp.zeros_like(part.passes))
        return part._replace(
            mini_step=jnp.zeros_like(part.mini_step),
            acc_grads=jax.tree.map(jnp.zeros_like, part.acc_grads),
            inner_opt_state=_map_own(without_passes, part.inner_opt_state),
        )

    state = _map_own(without_passes, state)
    received: DistributedState = broadcast_parameters(state, root_rank, process_set=process_set)
    return received


def _is_ours(part: Tree) -> bool:
    return isinstance(part, DistributedState)


def _ours_in(state: Tree) -> list[DistributedState]:
    return list(filter(_is_ours, jax.tree.leaves(state, is_leaf=_is_ours)))


def _map_own(function: Callable[..., Tree], *states: Tree) -> Tree:
    """Map the outermost states that hold a rank's passes: ours, or a MultiSteps around ours."""

    def is_own(part: Tree) -> bool:
        return _is_ours(part) or (isinstance(part, optax.MultiStepsState) and bool(_ours_in(part)))

    return jax.tree.map(
        lambda part, *more: function(part, *more) if is_own(part) else part, *states, is_leaf=is_own
    )


def _with_own_passes(theirs: Tree, own: Tree) -> Tree:
    if _is_ours(theirs):
        return theirs._replace(passes=own.passes, samples=own.samples, accumulated=own.accumulated)
    kept = own.acc_grads
    if (own.gradient_step, own.mini_step) != (theirs.gradient_step, theirs.mini_step):
        kept = jax.tree.map(jnp.zeros_like, kept)
        if own.mini_step:
            logger.warning(
                "join dropped %d of this rank's batches, which an optax.MultiSteps around the "
                "DistributedOptimizer had accumulated. Put it inside, or use "
                "backward_passes_per_step.",
                int(own.mini_step),
            )
    inner = _map_own(_with_own_passes, theirs.inner_opt_state, own.inner_opt_state)
    return theirs._replace(acc_grads=kept, inner_opt_state=inner)


def _harm_from_outside(has_samples: bool) -> str | None:
    """Say what harm an enclosing Optax wrapper does. Only its local variables identify it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            if "notfinite_count" in frame.f_locals or frame.f_locals.get("skip_state"):
                return (
                    "skips updates by each rank's own gradients, so a rank can fall a batch out of "
                    "step with the others. Put the wrapper inside."
                )
            if has_samples and "skip_state" in frame.f_locals:
                return (
                    "accumulates gradients without regard to their samples, so only the last "
                    "batch's are counted. Use backward_passes_per_step in its place."
                )
    return None


class _Wrapper:
    def __init__(self, inner: optax.GradientTransformationExtraArgs, shared: Functional) -> None:
        self._inner = inner
        self._shared = shared
        self._has_warned = False

    def init(self, params: Tree) -> DistributedState:
        trained = _trained(params) if self._shared.averager.options.passes_per_step > 1 else {}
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
        may_warn = not self._has_warned and is_traced(grads)
        if may_warn and (harm := _harm_from_outside(has_samples=samples is not None)):
            self._has_warned = True
            if self._shared.averager.group.roster.rank == 0:
                logger.warning("an Optax wrapper around the DistributedOptimizer %s", harm)
        return self.advance(grads, state, params, samples, extra)

    def advance(
        self,
        grads: Tree,
        state: DistributedState,
        params: Tree,
        samples: Any,
        extra: dict[str, Any],
    ) -> tuple[Tree, DistributedState]:
        """Take one pass, or flush if `grads` is None."""
        if not isinstance(state, DistributedState):
            raise TypeError("the state must come from this DistributedOptimizer's init or update")
        model, progress = params if grads is None else grads, Progress(*state[:-1])
        own = None if grads is None else _trained(grads)
        applied, combined, progress = in_python(
            self._shared.step,
            types_of((type_of((), bool), _trained(model), progress)),
            None if params is None else _trained(params),
            own,
            progress,
            samples,
            _learning_rates(state.inner_state),
        )

        def apply() -> Tree:
            updates, inner = self._inner.update(
                _with(model, combined), state.inner_state, params, **extra
            )
            if (options := self._shared.averager.options).how.op == Adasum:
                changes = allreduce(
                    _trained(updates),
                    op=Adasum,
                    compression=options.how.compression,
                    process_set=options.process_set,
                )
                updates = _with(updates, changes)
            return updates, inner

        def skip() -> Tree:
            if grads is None and not is_traced(applied):  # `apply` may lack its extra arguments.
                return jax.tree.map(jnp.zeros_like, model), state.inner_state
            updates, inner = jax.eval_shape(apply)
            kept = jax.tree.map(
                lambda old, new: jnp.asarray(old, new.dtype), state.inner_state, inner
            )
            return jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), updates), kept

        updates, inner_state = either(applied, apply, skip)
        return updates, DistributedState._make([*progress, inner_state])

    def join(
        self, params: Tree, state: Tree, others: tuple[Tree, ...], extra: dict[str, Any]
    ) -> tuple[Tree, ...]:
        ours = _ours_in(state)
        if not ours:
            raise TypeError("the state must come from this DistributedOptimizer's init or update")
        if not _is_ours(state) and any(each.accumulated for each in ours):
            raise TypeError(
                "join cannot apply accumulated passes through a transformation around the "
                "DistributedOptimizer. Wrap the whole chain."
            )

        def flush() -> None:
            nonlocal params, state
            if _is_ours(state):
                updates, state = self.advance(None, state, params, None, extra)
                params = optax.apply_updates(params, updates)

        def without_sums(part: Tree) -> Tree:
            return part._replace(accumulated={}) if _is_ours(part) else part

        def shared() -> Tree:
            everything = params, _map_own(without_sums, state), others
            return jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.asarray(leaf), everything)

        def take_over(received: Tree) -> None:
            nonlocal params, state, others
            params, theirs, others = jax.tree.map(jnp.asarray, received)
            state = _map_own(_with_own_passes, theirs, state)

        trained, progress = jax.tree.map(array_of, (_trained(params), Progress(*ours[0][:-1])))
        self._shared.join(trained, progress, flush, Part(shared, take_over))
        return params, state, *others


def _learning_rates(inner_state: Tree) -> list[Any]:
    """A state holds learning rates only under `optax.inject_hyperparams`."""
    leaves = jax.tree.leaves_with_path(inner_state)
    return [leaf for path, leaf in leaves if jax.tree_util.keystr(path).endswith(_LEARNING_RATE)]


def _trained(tree: Tree) -> dict[str, Any]:
    """Return the leaves that can have gradients, by their paths."""
    named = ((jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))
    return {name: jnp.asarray(leaf) for name, leaf in named if is_inexact(leaf)}


def _with(tree: Tree, leaves: dict[str, Any]) -> Tree:
    """Put the `leaves` from `_trained` back into the tree's shape. Other leaves get zeros."""

    def leaf_at(path: Any, old: Any) -> Any:
        name = jax.tree_util.keystr(path)
        return leaves[name] if name in leaves else np.zeros(np.shape(old), old.dtype)

    return jax.tree.map_with_path(leaf_at, tree)
