import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

import ringreduce as rr
import ringreduce.tensorflow as hvd
from ringreduce.tensorflow import operations

from support import RANK, SIZE, assert_job_still_works, only_on, several_ranks

v1 = tf.compat.v1
ROWS = 2 * SIZE
ONE_THREAD = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)


def eager(function, *inputs):
    return tf.nest.map_structure(np.asarray, function(*map(tf.constant, inputs)))


def function(function, *inputs):
    return eager(tf.function(function), *inputs)


def session(function, *inputs):
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as running:
        return running.run(function(*map(tf.constant, inputs)))


EVERY_WAY = pytest.mark.parametrize("run", [eager, function, session])
# Each collective, the same on an array of every rank's input, and how Horovod's gradient compares
# with that of the sum of all ranks' losses.
COLLECTIVES = {
    "average": (hvd.allreduce, lambda x, _: tf.reduce_mean(x, 0), 1),
    "scaled sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=6),
        lambda x, _: 3 * tf.reduce_sum(x, 0),
        1,
    ),
    "grouped": (
        lambda x: hvd.grouped_allreduce([x, 2 * x])[1],
        lambda x, _: 2 * tf.reduce_mean(x, 0),
        1,
    ),
    "uneven allgather": (
        lambda x: hvd.allgather(x[: RANK + 1]),
        lambda x, _: tf.concat([x[rank, : rank + 1] for rank in range(SIZE)], 0),
        1 / SIZE,
    ),
    "broadcast": (lambda x: hvd.broadcast(x, SIZE - 1), lambda x, _: x[-1], 1 / SIZE),
    "uneven reducescatter": (
        lambda x: hvd.reducescatter(x[:-1]),
        lambda x, rank: tf.reduce_mean(x, 0)[:-1][2 * rank : 2 * rank + 2],
        SIZE,
    ),
    "alltoall": (
        hvd.alltoall,
        lambda x, rank: tf.reshape(x[:, 2 * rank : 2 * rank + 2], [-1, 3]),
        1,
    ),
}


def value_and_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        result, loss = function(x)
    return result, tf.convert_to_tensor(tape.gradient(loss, x))


@EVERY_WAY
@pytest.mark.parametrize("kind", COLLECTIVES)
def test_values_and_gradients_equal_one_process(kind, run):
    ours, alone, factor = COLLECTIVES[kind]
    everyone = np.random.default_rng(0).normal(size=(SIZE, ROWS, 3)).astype(np.float32)

    def own_loss(x):
        result = ours(x)
        return result, (RANK + 1) * tf.reduce_sum(tf.sin(result))

    def all_losses(x):
        return alone(x, RANK), sum(
            (r + 1) * tf.reduce_sum(tf.sin(alone(x, r))) for r in range(SIZE)
        )

    value, gradient = value_and_gradient(all_losses, tf.constant(everyone))
    result = run(lambda x: value_and_gradient(own_loss, x), everyone[RANK])
    np.testing.assert_allclose(result[0], value, atol=1e-5)
    np.testing.assert_allclose(result[1], factor * gradient[RANK], atol=1e-4)


def test_a_tape_around_a_function_and_a_second_derivative():
    x, cube = tf.constant(1.0 + RANK), tf.function(lambda x: hvd.allreduce(x) ** 3)
    with tf.GradientTape() as outer:
        outer.watch(x)
        _, slope = value_and_gradient(lambda x: (x, cube(x)), x)
    mean = (SIZE + 1) / 2
    assert (slope, outer.gradient(slope, x)) == (3 * mean**2, 6 * mean)


@EVERY_WAY
def test_dtypes_are_kept_and_integers_truncate(run):
    large = np.full(100_000, RANK, np.float32)

    def reduce(number, array):
        return hvd.grouped_allreduce([number, tf.cast(array, tf.bfloat16), array])

    results = run(reduce, np.int32(-RANK), large)
    assert [each.dtype.name for each in results] == ["int32", "bfloat16", "float32"]
    assert results[0] == -((SIZE - 1) // 2)
    assert (results[1] == (SIZE - 1) / 2).all()
    assert (results[2] == (SIZE - 1) / 2).all()
    assert (large == RANK).all()


@EVERY_WAY
def test_indexed_slices_stay_sparse(run):
    def reduce(values):
        result = hvd.allreduce(tf.IndexedSlices(values, tf.fill([RANK + 1], RANK), [SIZE, 2]))
        return result.indices, tf.convert_to_tensor(result)

    indices, total = run(reduce, np.full((RANK + 1, 2), SIZE, np.float32))
    assert indices.tolist() == [rank for rank in range(SIZE) for _ in range(rank + 1)]
    assert total[:, 0].tolist() == list(range(1, SIZE + 1))


@EVERY_WAY
def test_alltoall_with_splits(run):
    rows, counts = run(hvd.alltoall, np.full(SIZE * RANK, RANK), np.full(SIZE, RANK))
    assert rows.tolist() == [rank for rank in range(SIZE) for _ in range(rank)]
    assert counts.tolist() == list(range(SIZE))


@pytest.mark.parametrize("run", [function, session])
def test_independent_chains_in_any_order_on_one_thread(run):
    assert tf.config.threading.get_inter_op_parallelism_threads() == 1

    def chains(x):
        results = {}
        for index in range(12)[:: -1 if RANK else 1]:
            first = hvd.allreduce(x + index, name=f"first {index}", op=hvd.Sum)
            results[index] = hvd.allreduce(first, name=f"second {index}")
        return results

    assert run(chains, 0.0) == {index: index * SIZE for index in range(12)}


def test_one_rank_may_trace_more_often_and_functions_nest():
    inner = tf.function(hvd.allreduce)

    @tf.function
    def outer(x):
        total = hvd.allreduce(tf.reduce_sum(x))
        for _ in tf.range(3):
            total += hvd.allreduce(1.0) if total > 0 else 0.0
        return total + inner(2.0) + inner(tf.constant(3.0))

    for rows in (1, 1 + RANK, 1 + 2 * RANK):
        assert outer(tf.eye(rows, 1)) == 9


def test_a_users_compressor():
    class Halving:
        compress = staticmethod(lambda tensor: (tf.cast(tensor / 2, tf.int32), tensor.dtype))
        decompress = staticmethod(lambda tensor, dtype: 2 * tf.cast(tensor, dtype))

    for run in (eager, function, session):
        assert run(lambda x: hvd.allreduce(x, op=hvd.Sum, compression=Halving), 5.0) == 4 * SIZE


@several_ranks
def test_eager_errors_have_both_types():
    with pytest.raises(
        tf.errors.FailedPreconditionError, match="Mismatched tensor shapes"
    ) as raised:
        hvd.allreduce(tf.ones(1 + RANK))
    assert isinstance(raised.value, hvd.MismatchError)
    with pytest.raises(ValueError if RANK else hvd.MismatchError, match="supersedes") as raised:
        hvd.allreduce(1.0, op=hvd.Sum, average=True if RANK else None)
    assert isinstance(raised.value, tf.errors.InvalidArgumentError) == (RANK > 0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="invalid root rank"):
        hvd.broadcast(1.0, SIZE)
    assert_job_still_works()


@several_ranks
@pytest.mark.parametrize("run", [function, session])
def test_an_error_in_a_graph_keeps_its_text(run):
    with pytest.raises(tf.errors.OpError, match="Mismatched tensor shapes"):
        run(hvd.allreduce, np.ones(1 + RANK))
    assert run(hvd.allreduce, 1.0) == 1


def test_xla_is_refused_with_what_to_set():
    with pytest.raises(ValueError, match="Set jit_compile=False"):
        tf.function(hvd.allreduce, jit_compile=True)(1.0)


@only_on(2)
@EVERY_WAY
def test_a_joined_rank_adds_zeros(run):
    if RANK == 1:
        assert run(hvd.allreduce, 4.0) == 2
    assert run(hvd.join) == 1


@several_ranks
def test_a_graph_may_hold_operations_of_a_set_that_this_rank_is_not_in():
    last = hvd.add_process_set([SIZE - 1])

    def either(x):
        is_member = hvd.process_set_included_op(last.process_set_id) > 0
        return tf.cond(is_member, lambda: hvd.allreduce(x, process_set=last), lambda: -x)

    assert session(either, 1.0) == (1 if last.included() else -1)
    assert (hvd.size_op(last.process_set_id), hvd.size_op(), hvd.rank_op()) == (1, SIZE, RANK)
    assert hvd.is_homogeneous()
    rr.remove_process_set(last)


def test_variables_and_objects_are_broadcast():
    variables = [tf.Variable([RANK, 7]), tf.Variable(RANK > 0), tf.Variable(1.0 * RANK)]
    tf.function(lambda: hvd.broadcast_variables(variables[:2], SIZE - 1))()
    assert hvd.broadcast_(variables[2:], 0) == [0]
    assert [v.numpy().tolist() for v in variables] == [[SIZE - 1, 7], SIZE > 1, 0]
    assert hvd.broadcast_object_fn(SIZE - 1)({"rank": RANK}) == {"rank": SIZE - 1}
    assert hvd.allgather_object(RANK) == list(range(SIZE))
    with pytest.raises(RuntimeError, match="Call broadcast_variables"):
        hvd.broadcast_global_variables(0)


def test_in_a_session_each_iteration_of_a_loop_has_its_own_name(monkeypatch):
    names, plain = [], operations.submit_by_device
    monkeypatch.setattr(operations, "submit_by_device", lambda *a: names.append(a[-1]) or plain(*a))

    def summed(rows):
        return tf.map_fn(lambda row: tf.map_fn(lambda e: hvd.allreduce(e, op=hvd.Sum), row), rows)

    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        result = summed(x := tf.constant([[1.0, 10], [100, 1000]]))
        result, (gradient,) = session.run([result, tf.gradients(result, x)])
    assert (result / SIZE).tolist() == [[1, 10], [100, 1000]]
    assert (gradient == SIZE).all()
    assert len(set(names)) == len(names) == 8

    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)
    with tf.Graph().as_default(), pytest.raises(ValueError, match="parallel_iterations=1"):
        summed(tf.ones([2, 2]))


def test_a_float16_is_scaled_alike_beside_an_integer():
    half, options = tf.constant([2.0**-10], tf.float16), {"prescale_factor": 2.0**17}
    _, beside = hvd.grouped_allreduce([tf.constant([1]), half], **options)
    assert beside.numpy() == hvd.allreduce(half, **options).numpy() == 128
