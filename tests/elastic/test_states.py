"""The states and the sampler, in a job of one."""

import numpy as np
import pytest

import ringreduce as rr


@pytest.fixture(autouse=True)
def job():
    rr.init()
    yield
    rr.shutdown()


def training(**options):
    params = {"w": np.zeros(3)}
    return params, rr.DistributedOptimizer(rr.optim.Adam(params, lr=0.5), **options)


def test_a_commit_is_a_copy_and_parameters_keep_their_memory():
    params, optimizer = training()
    state = rr.elastic.ObjectState(params=params, w=params["w"], optimizer=optimizer, log=[])
    optimizer.step({"w": np.ones(3)})
    state.commit()
    committed, results = params["w"].copy(), []
    for _ in range(2):
        state.log.append("lost")
        optimizer.step({"w": np.arange(3.0)})
        results.append(params["w"].tolist())
        state.restore()
        assert (state.log, optimizer.global_step) == ([], 1)
        assert state.params is params
        assert state.w is params["w"]
        assert params["w"].tolist() == committed.tolist()
    assert results[0] == results[1]


def test_a_commit_within_an_update_is_put_off(caplog):
    _, optimizer = training(backward_passes_per_step=2)
    state = rr.elastic.ObjectState(optimizer=optimizer, batches=0)
    for _ in range(3):
        optimizer.step({"w": np.ones(3)})
        state.batches += 1
        state.commit()
    for _ in range(100):
        state.commit()
    assert "commits did nothing" in caplog.text
    state.restore()
    assert (state.batches, optimizer.global_step) == (2, 1)


def test_a_program_may_go_back_by_itself_in_any_job():
    class Own(rr.elastic.State):
        value = 0

        def save(self):
            self.saved = self.value

        def restore(self):
            self.value = self.saved

        def sync(self):
            self.value = self._bcast_object(self.value)

    state, seen = Own(), []
    state.register_reset_callbacks([lambda: seen.append("reset")])

    @rr.elastic.run
    def train(state, more):
        seen.append(state.value)
        state.value += more
        state.commit()
        state.value += 100
        if len(seen) == 1:
            raise rr.HorovodInternalError()
        return state.value

    assert (train(state, more=1), seen) == (102, [0, "reset", 1])


def test_a_sampler_goes_on_where_its_commit_was():
    sampler = rr.elastic.ElasticSampler(10, seed=3)
    state, order = rr.elastic.ObjectState(sampler=sampler), list(sampler)
    sampler.record_batch(0, 4)
    state.commit()
    sampler.record_batch(1, 4)
    assert list(sampler) == order != sorted(order) == list(range(10))
    state.restore()
    sampler.set_epoch(0)  # A loop that begins each epoch with this must not repeat samples.
    assert (list(sampler), len(sampler)) == (order[4:], 6)
    sampler.set_epoch(1)
    assert list(sampler) != order


def test_optimizers_in_containers_are_restored_in_place():
    params, optimizer = training()
    state = rr.elastic.ObjectState(held={"all": [optimizer], "unused": None})
    optimizer.step({"w": np.ones(3)})
    state.restore()
    assert (state.held["all"][0] is optimizer, params["w"].tolist()) == (True, [0] * 3)


def test_refusals():
    with pytest.raises(TypeError, match="keyword of its own"):
        rr.elastic.ObjectState(mixed=[training()[1], 3])
    with pytest.raises(ValueError, match="'commit' is a method"):
        rr.elastic.ObjectState(commit=1)
    with pytest.raises(TypeError, match="must be an elastic state"):
        rr.elastic.run(print)({})
