import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import ringreduce as rr
import ringreduce.tensorflow as hvd
from ringreduce.tensorflow import graph
from ringreduce.training.gradients import averaging

from support import (
    RANK,
    SIZE,
    adasum_of,
    assert_same_bits_everywhere,
    notices,
    only_on,
    several_ranks,
)

v1 = tf.compat.v1
BOTH_WAYS = pytest.mark.parametrize("compiled", [lambda f: f, tf.function], ids=["eager", "graph"])
BOTH_KINDS = pytest.mark.parametrize(
    "sgd", [v1.train.GradientDescentOptimizer, keras.optimizers.SGD]
)
MEAN = (SIZE + 1) / 2  # of RANK + 1


def counted(monkeypatch, module, name):
    calls, plain = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or plain(*a, **k))
    return calls


@BOTH_WAYS
def test_a_tape_averages_any_structure_in_one_call(compiled, monkeypatch):
    sources = {"a": tf.Variable([1.0, 2.0]), "b": (tf.Variable(1.0), tf.Variable(1.0))}
    crossings = counted(monkeypatch, graph, "run")

    def gradients():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = (RANK + 1) * (tf.reduce_sum(sources["a"]) + 2 * sources["b"][0])
        return tape.gradient(loss, sources)

    result = compiled(gradients)()
    assert (list(result["a"]), result["b"]) == ([MEAN] * 2, (2 * MEAN, None))
    assert len(crossings) == 1


@several_ranks
def test_a_tape_does_not_pair_up_the_gradients_of_different_variables():
    variables = [tf.Variable(1.0), tf.Variable(1.0)]
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        loss = 1 * variables[RANK > 0]
    with pytest.raises(hvd.MismatchError, match="some None"):
        tape.gradient(loss, variables)


@BOTH_WAYS
@BOTH_KINDS
def test_a_tape_and_an_optimizer_reduce_once_unless_the_gradients_differ_again(
    compiled, sgd, monkeypatch
):
    w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(sgd(1.0), op=hvd.Sum)
    reductions = counted(monkeypatch, averaging, "submit_by_device")

    @compiled
    def step(own_part):
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = 1 * w
        optimizer.apply_gradients([(tf.minimum(tape.gradient(loss, w), 1.5) + own_part, w)])

    step(tf.constant(0.0))
    assert (w.numpy(), len(reductions)) == (-min(SIZE, 1.5), 0)
    step(tf.constant(1.0 * RANK))
    assert_same_bits_everywhere(w.numpy())
    w.assign(0)
    optimizer.apply_gradients([(tf.constant(1.0), w)])
    assert w.numpy() == -SIZE


@BOTH_WAYS
@BOTH_KINDS
@pytest.mark.parametrize("taped", [False, True])
def test_local_variables_are_scaled_once_and_kept(compiled, sgd, taped):
    shared, own = tf.Variable(0.0), tf.Variable(tf.zeros(1 + RANK))
    optimizer = hvd.DistributedOptimizer(sgd(1.0), backward_passes_per_step=2)
    if not taped:
        optimizer.register_local_var(own)

    @compiled
    def step():
        with tf.GradientTape() as tape:
            loss = (RANK + 1) * (shared + SIZE * tf.reduce_sum(own))
        if taped:
            tape = hvd.DistributedGradientTape(tape)
            tape.register_local_source(own)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, [own, shared]), [own, shared], strict=True)
        )

    with notices() as said:
        for _ in range(5):
            step()
        optimizer.join()
    assert (shared.numpy(), list(own.numpy()), said) == (
        -5 * MEAN,
        [-5 * (RANK + 1)] * (1 + RANK),
        [],
    )


@only_on(2)
@BOTH_WAYS
@pytest.mark.parametrize("passes", [1, 2])
def test_sparse_gradients_stay_sparse_beside_a_joined_rank(compiled, passes):
    table = tf.Variable(tf.zeros([4, 1]))
    inner = v1.train.MomentumOptimizer(1.0, 0.5)
    optimizer = hvd.DistributedOptimizer(
        inner, backward_passes_per_step=passes, average_aggregated_gradients=True
    )

    @compiled
    def step(rows, slope):
        optimizer.minimize(lambda: slope * tf.reduce_sum(tf.gather(table, rows)), var_list=[table])

    for rows, slope in [[([0, 0], 1.0), ([3], 2.0)], [([2], 4.0)]][RANK]:
        for _ in range(passes):
            step(tf.constant(rows), tf.constant(slope))
    optimizer.join()
    # A dense update would have let the momentum of rows 0 and 2 act again.
    assert table.numpy().ravel().tolist() == [-1, 0, -2, -1]


@only_on(2)
@BOTH_WAYS
def test_a_gradient_that_one_rank_lacks_counts_as_zeros(compiled):
    variables = [keras.Variable(1.0) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.5))
    grads = [[2.0, None, None], [None, 4.0, None]][RANK]
    step = compiled(lambda: optimizer.apply([g and tf.constant(g) for g in grads], variables))
    step()
    assert ([v.numpy() for v in variables], optimizer.global_step) == ([-0.5, -1.5, 1], 1)


@only_on(2)
def test_in_a_session_that_is_an_error():
    with tf.Graph().as_default(), v1.Session() as session:
        variables = [v1.get_variable(name, []) for name in "ab"]
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
        update = optimizer.minimize(1 * variables[RANK])
        session.run(v1.global_variables_initializer())
        with pytest.raises(tf.errors.OpError, match="Pass zeros in place of None"):
            session.run(update)


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("with_step", [True, False])
def test_a_monitored_session_that_clips_between_compute_and_apply(use_resource, with_step):
    with tf.Graph().as_default():
        w = v1.get_variable("w", initializer=[1.0 * RANK] * SIZE, use_resource=use_resource)
        step = v1.train.get_or_create_global_step() if with_step else None
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1.0, 0.0))
        ((gradient, _),) = optimizer.compute_gradients(8 * SIZE * w[RANK])
        update = optimizer.apply_gradients([(tf.clip_by_norm(gradient, 1), w)], step)
        with v1.train.MonitoredTrainingSession(
            hooks=[hvd.BroadcastGlobalVariablesHook(0)]
        ) as session:
            for done in range(1, 4):
                session.run(update)
                assert step is None or session.run(step) == done
            optimizer.join(session=session)
            np.testing.assert_allclose(session.run(w), -3 / SIZE**0.5, rtol=1e-6)
        assert len(v1.global_variables()) == 2 + with_step


def test_two_optimizers_with_one_step_in_one_run_on_one_thread():
    config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        step, updates = v1.train.get_or_create_global_step(), []
        variables = [v1.get_variable(name, initializer=0.0) for name in "ab"]
        for index, w in enumerate(variables):
            slow = tf.eye(300 if index == RANK else 1)
            slope = (index + 1) * (RANK + 1) * tf.linalg.det(slow + 0 * w)
            optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
            updates.append(optimizer.apply_gradients([(slope, w)], step))
        session.run(v1.global_variables_initializer())
        for _ in range(20):
            session.run(updates)
        assert session.run([step, *variables]) == [40, -20 * MEAN, -40 * MEAN]


@only_on(2)
def test_a_bare_join_evens_out_the_steps():
    w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(keras.optimizers.SGD(0.0))
    for _ in range(3 * RANK):
        optimizer.apply([tf.constant(1.0)], [w])
    hvd.join()
    optimizer.apply([tf.constant(1.0)], [w])
    assert optimizer.global_step == 4

    with tf.Graph().as_default(), v1.Session() as session:
        step = v1.train.get_or_create_global_step()
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(0.0))
        update = optimizer.minimize(1 * v1.get_variable("w", initializer=0.0), step)
        session.run(v1.global_variables_initializer())
        for operation in [*[update] * 3 * RANK, hvd.join(), update]:
            session.run(operation)
        assert session.run(step) == 4


def test_a_checkpoint_is_that_of_the_wrapped_optimizer():
    def saved(wrap):
        w = tf.Variable(1.0)
        optimizer = wrap(v1.train.AdamOptimizer())
        return w, optimizer, tf.train.Checkpoint(w=w, optimizer=optimizer)

    w, optimizer, checkpoint = saved(hvd.DistributedOptimizer)
    optimizer.apply_gradients([(tf.constant(3.0), w)])
    path = checkpoint.write(f"ram://checkpoint{RANK}")
    for wrap in (hvd.DistributedOptimizer, lambda plain: plain):
        again, restored, checkpoint = saved(wrap)
        status = checkpoint.read(path)
        assert restored.get_slot(again, "m").numpy() == optimizer.get_slot(w, "m").numpy() != 0
        status.expect_partial()


def test_samples_cannot_weight_what_is_averaged_already():
    w, optimizer = tf.Variable(0.0), hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1))
    with pytest.raises(ValueError, match="averaged already"):
        optimizer.apply_gradients(optimizer.compute_gradients(lambda: RANK * w, [w]), samples=1)


def test_the_wrong_optimizer_for_a_front_end():
    with pytest.raises(TypeError, match=r"ringreduce\.tensorflow\.$"):
        rr.DistributedOptimizer(v1.train.AdamOptimizer())
    with pytest.raises(TypeError, match="use a DistributedGradientTape"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(TypeError, match="only once"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(v1.train.AdamOptimizer()))


def test_where_there_is_a_gpu_keras_compiles_with_xla(monkeypatch):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
    model, ones = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]), np.ones((2, 1))
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
    assert model.jit_compile
    with pytest.raises(ValueError, match=r"Set jit_compile=False, in model\.compile"):
        model.fit(ones, ones, verbose=0)

    from ringreduce.tensorflow.keras.callbacks import BroadcastGlobalVariablesCallback

    with notices() as said:
        model.fit(ones, ones, verbose=0, callbacks=[BroadcastGlobalVariablesCallback(0)])
    assert (model.optimizer.global_step, len(said)) == (1, 1)


@only_on(2)
@BOTH_WAYS
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize(("passes", "taped"), [(1, 1), (2, 1), (2, 2), (1, 2)])
def test_what_a_tape_has_combined_counts_once_beside_a_joined_rank(compiled, op, passes, taped):
    variables = [tf.Variable([0.0]), tf.Variable([0.0])]
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0), op=op, backward_passes_per_step=passes
    )

    @compiled
    def step():
        with hvd.DistributedGradientTape(tf.GradientTape(), op=op) as tape:
            loss = tf.gather(variables[0], [0]) + variables[1]  # the first is sparse
        grads = tape.gradient(loss, variables[:taped]) + [tf.ones(1)] * (2 - taped)
        optimizer.apply(grads, variables)

    for _ in range([3, 6][RANK]):
        step()
    optimizer.join()
    assert [each.numpy().item() for each in variables] == [-9 if op is hvd.Sum else -4.5] * 2


def test_a_later_tape_can_average_what_an_earlier_one_left_local():
    w = tf.Variable(0.0)
    for is_local in (True, False):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = 1 * w
        if is_local:
            tape.register_local_source(w)
        tape.gradient(loss, w)
    hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)).apply([tf.constant(RANK + 1.0)], [w])
    assert w.numpy() == -MEAN


def test_a_module_is_broadcast_whole_whatever_it_calls_its_variables():
    module = tf.Module()
    module.weights, module.bias = tf.Variable([RANK, RANK]), tf.Variable(RANK)
    hvd.broadcast_variables(module, root_rank=0)
    assert not module.weights.numpy().any()
    assert module.bias.numpy() == 0


def test_one_optimizer_in_two_graphs():
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    for _ in range(2):
        with tf.Graph().as_default():
            train = optimizer.minimize((RANK + 1) * (w := tf.Variable(0.0)))
            with v1.train.MonitoredSession() as session:
                session.run(train)
                optimizer.join(session=session)
                assert session.run(w) == -MEAN


def test_a_tape_divides_before_it_narrows_beside_a_sparse_gradient():
    w, table = tf.Variable(tf.zeros(20_000)), tf.Variable(tf.zeros([3, 1]))
    options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 8}
    with hvd.DistributedGradientTape(tf.GradientTape(), **options) as tape:
        loss = 1e5 * (tf.reduce_sum(w) + tf.reduce_sum(tf.gather(table, [1])))
    dense, sparse = tape.gradient(loss, [w, table])
    rounded = 8 * float(np.float16(1e5 / 8))
    assert (dense.numpy() == rounded).all()
    assert tf.convert_to_tensor(sparse)[1, 0].numpy() == pytest.approx(1e5)
    scales = {"prescale_factor": 1 / 8, "postscale_factor": 8}
    result = hvd.allreduce(w + 1e5, compression=hvd.Compression.fp16, **scales)
    assert (result.numpy() == rounded).all()


@several_ranks
@pytest.mark.parametrize("compiled", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_variable_takes_the_roots_shape_or_is_named(compiled):
    own = tf.fill([2 + RANK, 1], RANK)
    variables = [tf.Variable(own, shape=shape) for shape in (tf.TensorShape(None), [None, 1])]
    compiled(lambda: hvd.broadcast_variables(variables, 1))()
    assert [variable.numpy().tolist() for variable in variables] == [[[1]] * 3] * 2
    fixed = tf.Variable(own, name="table")
    with pytest.raises(
        tf.errors.OpError, match=r"'table:0 \(variable 0\)' is int32 \(\d, 1\), but"
    ):
        compiled(lambda: hvd.broadcast_variables([fixed], 1))()


def test_training_with_the_plain_optimizer_gets_a_notice():
    w, plain = tf.Variable(0.0), tf.compat.v1.train.GradientDescentOptimizer(1.0)
    hvd.DistributedOptimizer(plain)
    with notices() as said:
        for _ in range(2):
            plain.minimize(lambda: 1.0 * w, var_list=[w])
    (notice,) = said
    assert "the optimizer that DistributedOptimizer returns" in notice


@BOTH_WAYS
def test_a_tape_takes_adasum(compiled):
    w, slopes = tf.Variable([0.0, 0.0]), [np.float32([1, rank]) for rank in range(SIZE)]

    def gradient():
        with tf.GradientTape() as tape:
            loss = w * slopes[RANK]
        return hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(loss, [w])[0]

    np.testing.assert_allclose(compiled(gradient)(), adasum_of(slopes), rtol=1e-6)


@pytest.mark.parametrize("way", ["eager", "function", "session"])
def test_a_v1_optimizer_combines_its_updates_by_adasum(way):
    slopes = [np.float32([7, rank - 0.5]) for rank in range(SIZE)]
    with tf.Graph().as_default() if way == "session" else contextlib.nullcontext():
        w, step = tf.Variable([0.0, 0.0]), tf.Variable(0, dtype=tf.int64)
        optimizer = hvd.DistributedOptimizer(
            v1.train.AdamOptimizer(0.5), op=hvd.Adasum, compression=hvd.Compression.fp16
        )

        def train():
            return optimizer.apply_gradients([(tf.constant(slopes[RANK]), w)], step)

        operation = (tf.function(train) if way == "function" else train)()
        if way == "session":
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
                session.run(operation)
                w, step = session.run([w, step])
    assert int(step) == 1
    np.testing.assert_allclose(w, adasum_of([-0.5 * np.sign(g) for g in slopes]), atol=1e-3)
