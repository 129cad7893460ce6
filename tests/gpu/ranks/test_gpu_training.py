import pickle

import numpy as np
import pytest

import ringreduce as rr

from gpu_support import full, gpu, host
from support import RANK, SIZE, assert_same_bits_everywhere, notices, several_ranks

OPTIMIZERS = {
    "SGD": lambda params: rr.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01),
    "Adam": lambda params: rr.optim.Adam(params, lr=0.05),
}


def gradients(params, x, y):
    error = x @ params["w"] + params["b"] - y
    return {"w": x.T @ error / len(x), "b": error.sum() / len(x)}


def model(place):
    return {"w": place(np.zeros(3, np.float32)), "b": place(np.zeros((), np.float32))}


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_ranks_equal_one_cpu_process_on_the_joined_batch(optimizer, passes):
    x = np.random.default_rng(0).normal(size=(23, 3)).astype(np.float32)
    y = x @ np.float32([1, 2, 3]) + 1
    ours, reference = model(gpu), model(np.asarray)
    opt, alone = (
        rr.DistributedOptimizer(optimizer(ours), backward_passes_per_step=passes),
        optimizer(reference),
    )
    own_x, own_y = rr.shard(gpu(x)), rr.shard(gpu(y))
    for _ in range(10):
        alone.step(gradients(reference, x, y))
        for part in range(passes):
            batch = own_x[part::passes], own_y[part::passes]
            opt.step(gradients(ours, *batch), samples=len(batch[0]))
    assert opt.global_step == 10
    for key, array in ours.items():
        np.testing.assert_allclose(host(array), reference[key], atol=1e-5)
    assert_same_bits_everywhere(*map(host, ours.values()))


def test_parameters_on_both_sides_and_missing_gradients():
    params = {"gpu": full(2, RANK), "cpu": np.full(2, RANK, np.float32), "unused": full(2, 7)}
    rr.broadcast_parameters(params)
    opt = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1), op=rr.Sum)
    opt.step({"gpu": full(2, 3) if RANK == 0 else None, "cpu": np.ones(2, np.float32)})
    assert [each.tolist() for each in params.values()] == [[-3] * 2, [-SIZE] * 2, [7] * 2]
    with pytest.raises(TypeError, match="'gpu' is on the CPU, but the parameter is on the GPU"):
        opt.step({"gpu": np.ones(2, np.float32)})


@several_ranks
def test_uneven_batches_and_join():
    w = full((), 0)
    opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1, momentum=0.5))
    for _ in range(2 if RANK == 0 else 0):
        opt.step([full((), 1)], samples=1)
    assert opt.join() == 0
    opt.step([full((), 1)])
    assert (opt.global_step, float(w)) == (3, -1 - 1.5 - 1.75)


def test_an_overflow_on_one_rank_is_skipped_on_all():
    w = full(2, 0)
    opt = rr.DistributedOptimizer(rr.optim.SGD({"w": w}, lr=1), skip_nonfinite=True)
    with notices() as logged:
        assert not opt.step({"w": full(2, np.inf if RANK == SIZE - 1 else 1)})
    assert f"'w' is not finite for rank {SIZE - 1}" in logged[0]
    assert opt.step({"w": full(2, 1)})
    assert (opt.global_step, opt.skipped_steps, w.tolist()) == (1, 1, [-1, -1])


@several_ranks
@pytest.mark.parametrize("change", ["none", "one bit", "a swap"])
def test_drift_is_noticed(change):
    values = np.arange(20_000, dtype=np.float32).reshape(100, -1)
    if RANK == 1 and change == "one bit":
        values.view(np.uint32)[-1, -1] ^= 1
    if RANK == 1 and change == "a swap":
        values[0, :2] = 1, 0
    params = {"same": full(0, 1), "w": gpu(values.T.copy()).T if RANK else gpu(values)}
    with notices() as logged:
        rr.DistributedOptimizer(rr.optim.SGD(params, lr=0)).step({"same": full(0, 1)})
    assert ["Parameter 'w' differs" in each for each in logged] == [True] * (change != "none")


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_state_moves_between_the_gpu_and_the_cpu(optimizer):
    params, state, reference = np.zeros(2, np.float32), None, optimizer([np.zeros(2, np.float32)])
    for place in (gpu, np.array, gpu):
        opt = rr.DistributedOptimizer(optimizer([w := place(params)]))
        if state and RANK == 0:
            opt.load_state_dict(pickle.loads(state))
        rr.broadcast_optimizer_state(opt)
        opt.step([place(np.float32([1, -2]))])
        reference.step([np.float32([1, -2])])
        params, state = np.float32(w.tolist()), pickle.dumps(opt.state_dict())
        assert b"cupy" not in state
        assert b"double" not in state
    assert opt.global_step == 3
    np.testing.assert_allclose(params, reference.params[0], rtol=1e-5)


@several_ranks
def test_asynchronous_updates_go_through_the_host():
    params = {"w": gpu(np.zeros(3, np.float32)), "on the cpu": np.zeros(1)}
    sgd = rr.optim.SGD(params, lr=1)
    opt = rr.DistributedOptimizer(sgd, replicas_to_aggregate=1, max_staleness=100)
    with notices() as logged:
        for _ in range(3 if RANK == 0 else 0):
            opt.step({"w": gpu(np.float32([1, 2, 3])), "on the cpu": [1.0]})
        opt.flush()
        assert (host(params["w"]).tolist(), params["on the cpu"]) == ([-3, -6, -9], -3)
        opt.join()
    assert (opt.global_step, logged) == (3, [])


@pytest.mark.parametrize("options", [{"op": rr.Adasum}, {"sharded": True}], ids=str)
def test_adasum_and_shards_equal_the_cpus(options):
    def train(place):
        params = model(place)
        optimizer = rr.DistributedOptimizer(OPTIMIZERS["SGD"](params), **options)
        for step in range(3):
            grads = {"w": np.float32([1, RANK, step]), "b": np.array(RANK + 1, np.float32)}
            optimizer.step({name: place(grad) for name, grad in grads.items()})
        return params

    on_gpu, on_cpu = train(gpu), train(np.array)
    for name, expected in on_cpu.items():
        np.testing.assert_allclose(host(on_gpu[name]), expected, rtol=1e-5)
