"""Runs Python on JAX's values: at once, or from inside a compiled function."""

import atexit
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

Tree: TypeAlias = Any

_P = ParamSpec("_P")
_T = TypeVar("_T")


def is_traced(tree: Tree) -> bool:
    """Is this part of a function that JAX is transforming or compiling?"""
    # While JAX compiles, it traces even an operation on constants.
    leaves = [*jax.tree.leaves(tree), jax.lax.stop_gradient(jnp.add(0.0, 0.0))]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def on_host(function: Callable[..., Tree], result_types: Tree, *arguments: Tree) -> Tree:
    """Call `function` with NumPy arrays. Calls keep the program's order, which pairs them up
    between ranks, and are made even if nothing uses the result."""

    def call(*given: Tree) -> Tree:
        return function(*jax.tree.map(np.asarray, given))

    if not is_traced(arguments):
        jax.effects_barrier()
        return jax.tree.map(jnp.asarray, call(*arguments))
    _finish_before_shutdown()
    if jax.default_backend() != "cpu":
        return io_callback(call, result_types, *arguments, ordered=True)
    return _on_buffers(call, result_types, arguments)


def _on_buffers(call: Callable[..., Tree], result_types: Tree, arguments: tuple[Tree, ...]) -> Tree:
    """A buffer callback copies no input, but has no order. Two empty ordered ones give it that."""

    def fill(_: object, outputs: Tree, __: object, *given: Tree) -> None:
        results = jax.tree.leaves(call(*given))
        for output, result in zip(jax.tree.leaves(outputs[1]), results, strict=True):
            np.asarray(output)[...] = result

    flag = type_of((), bool)
    begun = io_callback(lambda: np.True_, flag, ordered=True)
    run = buffer_callback(fill, (flag, result_types), has_side_effect=True)
    ended, results = run(begun, *jax.tree.map(jnp.asarray, arguments))
    io_callback(lambda _: None, None, ended, ordered=True)
    return results


def in_order(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a call that is never compiled. Compiled functions return before they have run."""

    @functools.wraps(function)
    def after_the_compiled(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        jax.effects_barrier()
        return function(*args, **kwargs)

    return after_the_compiled


@functools.cache
def _finish_before_shutdown() -> None:
    atexit.register(jax.effects_barrier)  # after init() registered its own, so it runs first


def type_of(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.inexact))
