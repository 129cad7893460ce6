"""Runs Python that waits for other ranks: at once, or as part of a graph.

A graph's operations share a few threads. If each of them waited for a collective that another rank
had not got round to, none would ever be free. Polling does not help, because a thread takes its own
newest work first. But the operation that reads a data set has a thread to itself. So one operation
hands over the inputs, a data set of one element does the work, and a third collects the results.
"""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph

from ringreduce.core.process.invitation import is_elastic
from ringreduce.core.tensors.arrays import Array
from ringreduce.tensorflow import bridge, errors

Work = Callable[[list[Array]], Sequence[Array]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

NO_XLA = (
    "ringreduce cannot run inside a function that XLA compiles. Set jit_compile=False, in "
    "model.compile(...) or tf.function(...). Keras turns it on by itself where there is a GPU."
)

_tokens = itertools.count()
_jobs: dict[int, Callable[[], Sequence[Array]]] = {}
_names_used: "weakref.WeakKeyDictionary[tf.Graph, Counter[object]]" = weakref.WeakKeyDictionary()


def unconverted(function: _Function) -> _Function:
    """Make AutoGraph leave the function alone, with all that it calls."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def is_for_session() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def can_change() -> bool:
    """Can the job change between now and the time when the operation that is being made runs?"""
    return is_elastic() and not tf.executing_eagerly()


def about_job(ask: Callable[[], int | None], name: str | None = None) -> tf.Tensor:
    """Return a number such as the size as a tensor, which follows an elastic job."""
    if not can_change():
        return tf.constant(int(ask() or 0), tf.int32, name=name or "Const")
    return tf.reshape(tf.numpy_function(lambda: np.int32(ask() or 0), [], tf.int32), [], name)


def pairing_name(kind: str, name: str | None, ignore_name_scope: bool, among: object) -> str | None:
    """A graph runs in any order, so there every operation needs a name. Each trace of a function
    counts afresh, since one rank may trace it more often than another."""
    if tf.executing_eagerly():
        return name
    graph = tf.compat.v1.get_default_graph()
    scope = "" if ignore_name_scope else graph.get_name_scope()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    parts = (getattr(graph, "name", "graph"), kind) if name is None else (scope, name)
    stem = "/".join(filter(None, parts))
    used = _names_used.setdefault(graph, Counter())
    used[stem, kind, among] += 1
    return stem if used[stem, kind, among] == 1 else f"{stem} ({used[stem, kind, among]})"


def loop_counters() -> list[tf.Tensor]:
    """Return the counters of enclosing loops, whose iterations a session may run at once."""
    if not is_for_session():
        return []
    graph, counters = tf.compat.v1.get_default_graph(), []
    context = graph._get_control_flow_context()
    loop = context and context.GetWhileContext()
    while loop:
        if loop.parallel_iterations > 1:
            raise ValueError(
                "with control flow v2 disabled, the iterations of a loop cannot be told apart, and "
                "ranks could pair up different ones. Pass parallel_iterations=1."
            )
        loop = loop.outer_context and loop.outer_context.GetWhileContext()
    while getattr(graph, "is_control_flow_graph", False):
        if isinstance(graph, WhileBodyFuncGraph):
            counters.append(graph.get_operations()[0].outputs[0])  # The counter is argument 0.
        graph = graph.outer_graph
    return counters


def run(
    work: Work, inputs: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec], ordered: bool
) -> list[tf.Tensor]:
    """Run `work` on the inputs. In a tf.function, `ordered` calls keep the program's order."""
    if tf.executing_eagerly():
        with errors.as_horovods():
            return list(map(bridge.tensor_of, _on_arrays(work, list(map(bridge.array_of, inputs)))))
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(NO_XLA)

    # Only py_function can leave tensors on a GPU, and a session's GPUs are not the eager ones.
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    if on_gpu and is_for_session():
        bridge.notice_host_route("This graph is for a tf.compat.v1 session")
        on_gpu = False
    call = tf.py_function if on_gpu else tf.numpy_function

    def begin(*given: Any) -> np.int64:
        token = next(_tokens)
        _jobs[token] = functools.partial(_on_arrays, work, list(map(bridge.array_of, given)))
        return np.int64(token)

    def finish(token: Any) -> list[Any]:
        results = _jobs.pop(int(token))()
        return list(map(bridge.tensor_of, results) if on_gpu else results)

    with tf.name_scope("ringreduce"):
        token = tf.reshape(begun := call(begin, list(inputs), tf.int64), [])
        with tf.device("/CPU:0"):
            done, steps = _on_own_thread(token)
        results = call(finish, [done], [spec.dtype for spec in specs])
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    order = getattr(tf.compat.v1.get_default_graph(), "experimental_acd_manager", None)
    if order and not ordered:
        for tensor in (begun, *steps, results[0]):
            order.run_independently(tensor.op)
    return list(results)


def _on_arrays(work: Work, arrays: list[Array]) -> Sequence[Array]:
    with bridge.working_on(arrays):
        return work(arrays)


def _on_own_thread(token: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
    worker, form = _worker(), {"output_types": [tf.int64], "output_shapes": [[]]}
    worker.add_to_graph()
    source = tf.raw_ops.TensorDataset(components=[token], output_shapes=[[]])
    mapped = tf.raw_ops.MapDataset(
        input_dataset=source, other_arguments=[], f=worker, use_inter_op_parallelism=False, **form
    )
    (done,) = tf.raw_ops.DatasetToSingleElement(dataset=mapped, **form)
    return done, [source, mapped, done]


@functools.cache
def _worker() -> Any:
    function = tf.function(lambda token: tf.numpy_function(_do, [token], tf.int64), autograph=False)
    with tf.Graph().as_default():
        return function.get_concrete_function(tf.TensorSpec([], tf.int64))


def _do(token: np.int64) -> np.int64:
    """Keep any error for the next operation, since a data set would wrap it in its own message."""
    outcome: Future[Sequence[Array]] = Future()
    try:
        outcome.set_result(_jobs[int(token)]())
    except Exception as error:
        outcome.set_exception(error)
    _jobs[int(token)] = outcome.result
    return token
