"""Runs Python on JAX's values: at once, or from inside a compiled function."""

import atexit
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from ringreduce.core.tensors.arrays import Array
from ringreduce.core.tensors.devices import beside, cuda, gpu_view, is_on_gpu, on_gpu_of

Tree: TypeAlias = Any

_P = ParamSpec("_P")
_T = TypeVar("_T")


def is_traced(tree: Tree) -> bool:
    """Is this part of a function that JAX is transforming or compiling?"""
    # While JAX compiles, it traces even an operation on constants.
    leaves = [*jax.tree.leaves(tree), jax.lax.stop_gradient(jnp.add(0.0, 0.0))]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def in_python(function: Callable[..., Tree], result_types: Tree, *arguments: Tree) -> Tree:
    """Call `function` with NumPy or CuPy arrays. Calls keep the program's order, which pairs them
    up between ranks, and are made even if nothing uses the result."""

    def call(*given: Tree) -> Tree:
        return function(*jax.tree.map(array_of, given))

    if not is_traced(arguments):
        jax.effects_barrier()
        arrays = jax.tree.map(array_of, arguments)
        with working_on(jax.tree.leaves(arrays)):
            return jax.tree.map(tensor_of, function(*arrays))
    _finish_before_shutdown()
    if not _can_read_buffers():
        return io_callback(call, result_types, *arguments, ordered=True)
    return _on_buffers(call, result_types, arguments)


def _can_read_buffers() -> bool:
    """Another maker's GPU is a "gpu" too. Its arrays go through the host, as a TPU's do."""
    return jax.default_backend() == "cpu" or "cuda" in jax.devices()[0].client.platform_version


@contextmanager
def working_on(arrays: Sequence[Array]) -> Iterator[None]:
    """After this context, JAX waits for CuPy's work before it reuses the arrays' memory."""
    with on_gpu_of(arrays):
        yield
        if (first := next(filter(is_on_gpu, arrays), None)) is not None:
            tensor_of(beside(np.zeros(1, np.uint8), first))


def _on_buffers(call: Callable[..., Tree], result_types: Tree, arguments: tuple[Tree, ...]) -> Tree:
    """A buffer callback copies no input but is unordered, so it runs between two ordered ones."""

    def fill(context: Any, outputs: Tree, begun: Any, *given: Tree) -> None:
        with _stream_of(context, begun):
            results = jax.tree.leaves(call(*given))
            for output, result in zip(jax.tree.leaves(outputs[1]), results, strict=True):
                view = array_of(output)
                view[...] = result if is_on_gpu(result) else beside(np.asarray(result), view)

    flag = type_of((), bool)
    begun = io_callback(lambda: np.True_, flag, ordered=True)
    run = buffer_callback(fill, (flag, result_types), has_side_effect=True)
    ended, results = run(begun, *jax.tree.map(jnp.asarray, arguments))
    io_callback(lambda _: None, None, ended, ordered=True)
    return results


def _stream_of(context: Any, buffer: Any) -> AbstractContextManager[object]:
    """Within this context, CuPy queues its work on XLA's stream."""
    if not is_on_gpu(buffer):
        return nullcontext()
    return cuda.on_stream(cuda.device_of(buffer), context.stream)


def array_of(leaf: Any) -> Array:
    view: Array = gpu_view(leaf, "the array", False) if is_on_gpu(leaf) else np.asarray(leaf)
    return view


def tensor_of(array: Any) -> Any:
    if not is_on_gpu(array):
        return jnp.asarray(array)
    # CuPy reuses a freed array's memory whatever JAX has queued on it, so JAX gets a copy.
    with on_gpu_of([array]):
        own = jnp.copy(jax.dlpack.from_dlpack(array))
        array_of(own)  # This makes CuPy's stream wait for the copy.
    return own


def either(condition: Any, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    if isinstance(condition, jax.core.Tracer):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()  # `cond` would compile both at every call.


def in_order(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Make `function` wait for earlier compiled calls, which return before they have run."""

    @functools.wraps(function)
    def after_the_compiled(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        jax.effects_barrier()
        return function(*args, **kwargs)

    return after_the_compiled


def forget_failed_work() -> None:
    """Ordered callbacks hand on a token, and one that has failed would fail all later calls."""
    from jax._src.dispatch import runtime_tokens

    with suppress(Exception):
        jax.effects_barrier()
    runtime_tokens.clear()


@functools.cache
def _finish_before_shutdown() -> None:
    atexit.register(jax.effects_barrier)  # This runs before the handler that init() registered.


def type_of(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))


def types_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda each: type_of(each.shape, each.dtype), tree)


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(getattr(array, "dtype", type(array)), jnp.inexact))
