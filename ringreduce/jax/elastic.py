"""Elastic training for JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ringreduce.elastic import ElasticSampler, HostsUpdatedInterrupt, ObjectState, State, run
from ringreduce.jax.bridge import Tree, forget_failed_work, is_key
from ringreduce.jax.optimizer import DistributedState
from ringreduce.training.stateful import Part

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "JaxState", "State", "run"]


class JaxState(ObjectState):
    """Each keyword is a pytree, and becomes an attribute. Assign a step's results to those."""

    def on_reset(self) -> None:
        jax.clear_caches()  # A compiled function may hold the size of the last job.
        super().on_reset()

    def _values_part(self, names: list[str]) -> Part:
        plain = super()._values_part(names)
        return _Trees(plain.read, plain.write)

    def _wait_for_work(self) -> None:
        jax.effects_barrier()

    def _forget_work(self) -> None:
        forget_failed_work()


class _Trees(Part):
    """It reads them as their structure, their leaves in host memory, and what each leaf was."""

    def __init__(self, trees: Callable[[], Tree], take: Callable[[Tree], object]) -> None:
        def read() -> list[Any]:
            leaves, structure = jax.tree.flatten(trees())
            return [structure, list(map(_on_host, leaves)), list(map(_kind_of, leaves))]

        def write(state: list[Any]) -> None:
            take(jax.tree.unflatten(state[0], list(map(_from_host, *state[1:]))))

        super().__init__(read, write)
        self._trees = trees

    def global_step(self) -> int | None:
        return next(
            (int(each.global_step) for each in _found(self._trees(), DistributedState)), None
        )

    def is_accumulating(self) -> bool:
        trees = self._trees()
        around = (s for s in _found(trees, optax.MultiStepsState) if _found(s, DistributedState))
        passes = (each.passes for each in _found(trees, DistributedState))
        return any(passes) or any(each.mini_step for each in around)


def _found(tree: Tree, kind: type) -> list[Any]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kind))
    return [each for each in leaves if isinstance(each, kind)]


def _kind_of(leaf: Any) -> str | bool:
    """Return the name of a random key's generator, or else whether the leaf is one of JAX's."""
    return str(jax.random.key_impl(leaf)) if is_key(leaf) else isinstance(leaf, jax.Array)


def _on_host(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return leaf
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _from_host(leaf: Any, kind: str | bool) -> Any:
    if isinstance(kind, str):
        return jax.random.wrap_key_data(jnp.asarray(leaf), impl=kind)
    return jnp.asarray(leaf) if kind else leaf
