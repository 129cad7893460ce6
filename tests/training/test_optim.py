"""The optimizers, their saved state and their checks, on one rank with no MPI."""

import collections
import pickle

import numpy as np
import pytest
from sklearn.neural_network._stochastic_optimizers import AdamOptimizer, SGDOptimizer

import ringreduce as rr


@pytest.fixture(autouse=True)
def one_rank():
    rr.init()
    yield
    rr.shutdown()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda params: rr.optim.SGD(params, 0.1, momentum=0.9),
            lambda params: SGDOptimizer(params, 0.1, momentum=0.9, nesterov=False),
        ),
        (
            lambda params: rr.optim.Adam(params, 0.1, betas=(0.8, 0.99), eps=0),
            lambda params: AdamOptimizer(params, 0.1, beta_1=0.8, beta_2=0.99, epsilon=0),
        ),
    ],
)
def test_updates_agree_with_scikit_learn(ours, theirs):
    actual, expected = [np.zeros(4)], [np.zeros(4)]
    optimizer, reference = ours(actual), theirs(expected)
    for grad in np.random.default_rng(0).normal(size=(50, 4)):
        optimizer.step([grad])
        reference.update_params(expected, [grad])
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_lr_follows_the_global_step_not_the_passes():
    w = np.zeros(())
    plain = rr.optim.SGD([w], lr=lambda step: np.asarray(10.0**step))
    optimizer = rr.DistributedOptimizer(plain, backward_passes_per_step=2, skip_nonfinite=True)
    for grad in [1, 0, np.inf, 0, 1, 1]:
        optimizer.step([grad])
    assert w == -21
    optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))
    optimizer.step([3])
    optimizer.flush()
    assert (w, optimizer.global_step, optimizer.skipped_steps) == (-321, 3, 1)


def test_adam_on_float16_does_not_underflow():
    w = np.zeros(2, np.float16)
    rr.optim.Adam([w], lr=0.5).step([np.array([1e-4, 0], np.float16)])
    assert w.tolist() == [-0.5, 0]


def test_state_loaded_before_wrapping_is_kept():
    earlier = rr.optim.SGD([np.zeros(())], lr=1, momentum=0.5)
    earlier.step([8])
    state = earlier.state_dict()
    earlier.step([100])  # must not reach the saved copy

    w = np.zeros(())
    plain = rr.optim.SGD([w], lr=0.1)
    plain.load_state_dict(state)
    optimizer = rr.DistributedOptimizer(plain)
    optimizer.step([0])
    assert (w, optimizer.global_step) == (-4, 2)


def saved_in_format_1():
    """Spelt out, because every later version must load it."""
    slots = {"w": {"updates": 1, "mean": np.array([0.5]), "mean_square": np.array([0.5])}}
    options = {"lr": 0.25, "weight_decay": 0.0, "betas": (0.5, 0.5), "eps": 0.0}
    adam = {"format": 1, "kind": "Adam", "global_step": 7, "options": options, "slots": slots}
    wrapper = {"format": 1, "kind": "DistributedOptimizer", "global_step": 7, "skipped_steps": 2}
    return wrapper | {"optimizer": adam}


def test_format_1_loads():
    w = np.zeros(1)
    optimizer = rr.DistributedOptimizer(rr.optim.Adam({"w": w}))
    optimizer.load_state_dict(saved_in_format_1())
    assert optimizer.state_dict() == saved_in_format_1()
    optimizer.step({"w": [1]})
    assert (w, optimizer.global_step, optimizer.skipped_steps) == (-0.25, 8, 2)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: state.clear(), "not the state of DistributedOptimizer"),
        (lambda state: state.update(format=2), "format 2.*Upgrade"),
        (lambda state: state.update(state["optimizer"]), "saved by Adam"),
        (lambda state: state.update(global_step=-1), "global_step must be at least 0"),
        (lambda state: state.update(optimizer=None), "not saved around"),
        (lambda state: state.pop("skipped_steps"), "no 'skipped_steps'"),
        (lambda state: state["optimizer"].update(kind="SGD"), "saved by SGD"),
        (lambda state: state["optimizer"]["options"].update(eps=-1), "eps must be"),
        (lambda state: state["optimizer"]["slots"].update(v={}), "'v', unknown here"),
        (lambda state: state["optimizer"]["slots"]["w"].pop("mean"), "must hold"),
        (lambda state: state["optimizer"]["slots"]["w"].update(mean=np.ones(2)), r"shape \(2,\)"),
    ],
)
def test_bad_state_changes_nothing(spoil, cause):
    optimizer = rr.DistributedOptimizer(rr.optim.Adam({"w": np.zeros(1)}))
    before, state = optimizer.state_dict(), saved_in_format_1()
    spoil(state)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(state)
    assert optimizer.state_dict() == before


def sgd(**options):
    return rr.DistributedOptimizer(rr.optim.SGD({"w": np.zeros(2)}, lr=1), **options)


def mixing_samples():
    optimizer = sgd(backward_passes_per_step=3)
    optimizer.step({}, samples=1)
    optimizer.step({})


def adding_a_parameter_while_accumulating():
    optimizer = sgd(backward_passes_per_step=2)
    optimizer.step({"w": [1, 1]})
    optimizer.optimizer.params["a"] = np.zeros(2)
    optimizer.flush()


FROM_TORCH = type("Mine", (type("SGD", (), {"__module__": "torch.optim.sgd"}),), {})


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: rr.optim.SGD(np.zeros(2), 1), TypeError, "dict or a list"),
        (lambda: rr.optim.SGD({"b": 0.0}, 1), TypeError, "'b' is of type float"),
        (lambda: rr.optim.SGD([np.broadcast_to(1.0, 2)], 1), ValueError, "read-only"),
        (lambda: rr.optim.SGD([], float("nan")), ValueError, "lr must be"),
        (lambda: rr.optim.SGD([], 1, momentum=1), ValueError, "momentum must be"),
        (lambda: rr.optim.SGD([], lambda step: None).step([]), TypeError, r"lr\(0\) must be"),
        (lambda: rr.optim.SGD([np.arange(2)], 1).step([[1, 1]]), TypeError, "cannot be trained"),
        (lambda: rr.optim.SGD([np.zeros(1)], 1).step([]), ValueError, "0 gradients for 1"),
        (lambda: rr.optim.Adam([], betas=0.9), TypeError, "pair"),
        (lambda: rr.DistributedOptimizer(FROM_TORCH()), TypeError, r"ringreduce\.torch"),
        (lambda: rr.DistributedOptimizer(object()), TypeError, "needs `params`"),
        (lambda: rr.DistributedOptimizer(sgd()), TypeError, "only once"),
        (lambda: sgd(op=rr.Max), ValueError, "Average or Sum"),
        (lambda: sgd(backward_passes_per_step=0), ValueError, "at least 1"),
        (lambda: sgd(op=rr.Sum).step({}, samples=1), ValueError, "samples weights an average"),
        (lambda: sgd().step({}, samples=-1), ValueError, "samples must be at least 0"),
        (lambda: sgd().step({"v": [1, 1]}), ValueError, "'v', but no such parameter"),
        (lambda: sgd().step({"w": 1.0}), ValueError, r"has shape \(\)"),
        (lambda: sgd().step({"w": [1j, 1j]}), TypeError, "does not convert"),
        (lambda: sgd().step({"w": np.ma.ones(2)}), TypeError, "masked"),
        (lambda: sgd().join(3), TypeError, "cannot copy int"),
        (lambda: sgd(compression="fp16"), TypeError, "compression must be"),
        (lambda: sgd(process_set=[0]), TypeError, "must be a ProcessSet"),
        (lambda: rr.shard((np.ones(3), np.ones(3))), TypeError, "Shard each"),
        (lambda: sgd().step([[1, 1]]), TypeError, "must be a dict"),
        (lambda: setattr(sgd(), "lr", 0.1), AttributeError, "lr"),
        (mixing_samples, ValueError, "to every step"),
        (adding_a_parameter_while_accumulating, ValueError, r"flush\(\) before"),
    ],
)
def test_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_shard_shuffles_by_epoch_and_seed():
    def order(**options):
        return tuple(rr.shard(20, shuffle=True, **options))

    assert order(epoch=1) == order(epoch=1)
    assert len({order(), order(epoch=1), order(seed=1), tuple(range(20))}) == 4
    with pytest.raises(TypeError, match="not generator"):
        rr.shard(index for index in range(3))


class Samples:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, place):
        return self.items[place]


def test_a_lazy_share_serves_as_a_list():
    share = rr.shard(samples := Samples([3, 1, 2]))
    assert (share.copy(), share * 2) == ([3, 1, 2], [3, 1, 2] * 2)
    assert type(rr.shard(collections.deque([1]))) is list
    assert (share, share[1:] + [0], [0] + share[:1]) == ([3, 1, 2], [1, 2, 0], [0, 3])  # noqa: RUF005
    assert np.array(pickle.loads(pickle.dumps(share))).tolist() == [3, 1, 2]
    share.append(0)
    share.sort()
    share[1] = share.pop()
    assert (share, samples.items) == ([0, 3, 2], [3, 1, 2])
