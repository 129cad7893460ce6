"""Collectives on pytrees. Except in an alltoall, a tree's leaves travel in one call.

Gradients are those of the sum of all ranks' losses, as for JAX's own collectives.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import random

from ringreduce.core.collectives.submit import GROUPED, check_has_rows, place_of_root, submit
from ringreduce.core.collectives.transfers import exchange
from ringreduce.core.groups.calls import REDUCTIONS, Kind, rows_of
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.ops import Average, ReduceOp, Sum
from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.compression import Compression, Compressor
from ringreduce.core.tensors.staging import ONE, Arithmetic
from ringreduce.core.terms import Terms
from ringreduce.jax.bridge import Tree, in_python, is_inexact, is_key, is_traced, type_of
from ringreduce.training.broadcasts import StateEntry
from ringreduce.training.checks.replicas import restart_schedules
from ringreduce.training.wrapper import spread_entries

_Leaves = Sequence[Any]


@dataclass(frozen=True)
class _Collective:
    kind: Kind
    process_set: ProcessSet
    name: str | None
    argument: Any = None  # an Arithmetic, or the root
    is_state: bool = False  # The tree is the state of a model or of an optimizer.

    @property
    def group(self) -> Group:
        """It is looked up at each call, since a compiled function can outlive a job."""
        return group_of(self.process_set)

    def __call__(self, tree: Tree) -> Tree:
        if self.kind is not Kind.BROADCAST or not any(map(is_key, jax.tree.leaves(tree))):
            return self._on_numbers(tree)

        def like(own: Any, result: Any) -> Any:
            return (
                random.wrap_key_data(result, impl=random.key_impl(own)) if is_key(own) else result
            )

        numbers = jax.tree.map(lambda leaf: random.key_data(leaf) if is_key(leaf) else leaf, tree)
        return jax.tree.map(like, tree, self._on_numbers(numbers))

    def _on_numbers(self, tree: Tree) -> Tree:
        if not is_traced(tree):
            jax.effects_barrier()  # Even a refused call must come after the earlier compiled ones.
        with self.group.refusing(self.kind, self.name):
            paths, structure = jax.tree.flatten_with_path(tree)
            leaves = [jnp.asarray(leaf) for _, leaf in paths]
            types = [
                self._result_type(leaf, _label(path))
                for (path, _), leaf in zip(paths, leaves, strict=True)
            ]
        # Ranks compare the paths, or leaves of one shape would pair up whatever their names.
        names = f"leaves {zlib.crc32(str([path for path, _ in paths]).encode()):08x}"
        labels = [jax.tree_util.keystr(path) for path, _ in paths] if self.is_state else None
        if not is_traced(leaves):
            return structure.unflatten(self._run(leaves, types, names, labels))
        # JAX must know the result's shape beforehand, so here ranks cannot differ in their rows.
        rows = f"rows {[leaf.shape[:1] for leaf in leaves]}" * (self.kind is Kind.ALLGATHER)

        def forward(*given: Any) -> _Leaves:
            return self._run(given, types, f"{names} {rows}".strip(), labels)

        def backward(_: None, cotangents: _Leaves) -> tuple[Any, ...]:
            wanted = {i: each for i, each in enumerate(cotangents) if is_inexact(inputs[i])}
            found = self._adjoint(wanted, inputs)
            return tuple(found.get(index) for index in range(len(inputs)))

        inputs = [type_of(leaf.shape, leaf.dtype) for leaf in leaves]
        differentiable = jax.custom_vjp(forward)
        differentiable.defvjp(lambda *given: (differentiable(*given), None), backward)
        return structure.unflatten(differentiable(*leaves))

    def _run(
        self, leaves: _Leaves, types: _Leaves, purpose: str, labels: list[str] | None = None
    ) -> _Leaves:
        may_reshape = labels is not None and not is_traced(leaves)

        def accept(_: int, own: StateEntry, theirs: StateEntry) -> StateEntry:
            return own._replace(shape=theirs.shape) if may_reshape else own

        def call(arrays: list[Array]) -> list[Array]:
            if labels is not None:
                restart_schedules()
                return spread_entries(self.group, labels, arrays, self.argument, accept, self.name)
            results = self._submit(arrays, Terms(purpose))
            return [
                each.astype(t.dtype, copy=False) for each, t in zip(results, types, strict=True)
            ]

        return list(in_python(call, list(types), list(leaves)))

    def _submit(self, arrays: list[Array], terms: Terms) -> list[Array]:
        if self.kind is not Kind.ALLTOALL:
            return list(
                submit(self.group, self.kind, arrays, GROUPED, self.name, self.argument, terms)
            )
        return [exchange(self.group, array, None, 0, self.name, False) for array in arrays]

    def _result_type(self, leaf: Any, what: str) -> Any:
        roster, shape, dtype = self.group.roster, leaf.shape, leaf.dtype
        if self.kind in REDUCTIONS:
            dtype = self.argument.checked().result_dtype(dtype, what, in_place=False)
        if self.kind in (Kind.REDUCESCATTER, Kind.ALLTOALL):
            check_has_rows(self.kind, [shape])
        if self.kind is Kind.BROADCAST:
            place_of_root(self.group, self.argument)
        elif self.kind is Kind.ALLGATHER:
            shape = (roster.size * (shape[0] if shape else 1), *shape[1:])
        elif self.kind is Kind.REDUCESCATTER:
            shape = (rows_of(roster.rank, roster.size, shape[0]), *shape[1:])
        return type_of(shape, dtype)

    def _adjoint(self, cotangents: dict[int, Any], inputs: _Leaves) -> dict[int, Any]:
        roster, how = self.group.roster, self.argument
        if self.kind in REDUCTIONS and how.op not in (Average, Sum):
            raise TypeError(
                f"{how.op.name} has no gradient. Put jax.lax.stop_gradient on its input."
            )
        if self.kind is Kind.ALLGATHER:
            sums = replace(self, kind=Kind.REDUCESCATTER, argument=Arithmetic(Sum))(cotangents)
            return {index: each.reshape(inputs[index].shape) for index, each in sums.items()}
        if self.kind is Kind.BROADCAST:
            sums = _Collective(Kind.ALLREDUCE, self.process_set, self.name, Arithmetic(Sum))(
                cotangents
            )
            return dict(sums) if roster.job_ranks[roster.rank] == how else {}
        if self.kind is Kind.REDUCESCATTER:
            # The shares may differ in length, but every rank knows their total.
            types = [inputs[index] for index in cotangents]
            gather = replace(self, kind=Kind.ALLGATHER, argument=None)
            whole = gather._run(list(cotangents.values()), types, "")
            scale = how.prescale * how.postscale / (roster.size if how.op is Average else 1)
            return {index: each * scale for index, each in zip(cotangents, whole, strict=True)}
        return dict(self(cotangents))


def _label(path: Any) -> str:
    return f"the leaf {jax.tree_util.keystr(path)}" if path else "the array"


def allreduce(
    tree: Tree,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    compression: Compressor = Compression.none,
    prescale_factor: float = ONE,
    postscale_factor: float = ONE,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Combine each leaf over all ranks, element by element."""
    how = Arithmetic(op, compression, prescale_factor, postscale_factor)
    return _Collective(Kind.ALLREDUCE, process_set, name, how)(tree)


def reducescatter(
    tree: Tree,
    *,
    op: ReduceOp = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Combine each leaf over all ranks, and return this rank's share of its rows."""
    return _Collective(Kind.REDUCESCATTER, process_set, name, Arithmetic(op))(tree)


def broadcast(
    tree: Tree,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Return `root_rank`'s tree. All ranks pass the same shapes and dtypes."""
    return _Collective(Kind.BROADCAST, process_set, name, root_rank)(tree)


def broadcast_parameters(
    tree: Tree,
    root_rank: int = 0,
    *,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tree:
    """Return `root_rank`'s tree. Unless traced, a leaf may have another shape on other ranks."""
    return _Collective(Kind.BROADCAST, process_set, name, root_rank, is_state=True)(tree)


def allgather(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Join all ranks' leaves along the first dimension. Unless traced, they may differ in it."""
    return _Collective(Kind.ALLGATHER, process_set, name)(tree)


def alltoall(
    tree: Tree, *, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tree:
    """Send each rank an equal share of each leaf's rows, and return those received."""
    return _Collective(Kind.ALLTOALL, process_set, name)(tree)
