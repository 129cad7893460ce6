import os
import signal
import sys
import time

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import ringreduce as rr
from ringreduce.ray import RayExecutor, ray_logger

from jobs import eventually, is_running

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """It has two nodes. Their GPUs are only numbers."""
    node = {"num_cpus": 2, "num_gpus": 2, "resources": {"TPU": 0}, "object_store_memory": 1 << 27}
    nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    nodes.add_node(**node)
    ray.init(nodes.address)
    yield
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert eventually(lambda: ray.available_resources().get("CPU") == 4)


@pytest.fixture
def started():
    executors = []

    def start(*args, **options):
        executors.append(RayExecutor(RayExecutor.create_settings(), **options))
        executors[-1].start(*args)
        return executors[-1]

    yield start
    for each in executors:
        each.shutdown()


def test_the_example_gives_the_same_bits_as_under_ringrun(started, digits):
    train, expected = digits
    assert started(num_workers=2).run(train) == expected


class Counter:
    def __init__(self, first):
        rr.init()
        self.count = first

    def add(self):
        self.count += rr.allreduce(1, op=rr.Sum)
        ray_logger.log((rr.rank(), self.count))
        return self.count


def test_workers_keep_their_state_even_after_an_error_that_stops_nobody(started):
    executor, logged = started(Counter, [10], num_workers=2), []
    assert executor.execute(Counter.add, callbacks=[logged.append]) == [12, 12]
    assert sorted(logged) == [(0, 12), (1, 12)]
    with pytest.raises(ZeroDivisionError):
        executor.execute_single(lambda _: 1 / 0)
    assert executor.execute(Counter.add) == [14, 14]
    assert ray.get(executor.run_remote(lambda n: n + rr.rank(), [5])) == [5, 6]


def test_local_ranks_and_gpus(started):
    def place():
        rr.init()
        own = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[rr.local_rank()]
        assert [own] == list(map(str, ray.get_gpu_ids()))
        return rr.rank(), rr.cross_rank(), rr.local_rank(), rr.allreduce(1, op=rr.Sum)

    executor = started(num_hosts=2, num_workers_per_host=2, use_gpu=True)
    assert executor.run(place) == [(0, 0, 0, 4), (1, 0, 1, 4), (2, 1, 0, 4), (3, 1, 1, 4)]


def test_it_uses_the_callers_placement_group():
    @ray.remote(num_cpus=0)
    def trial():
        executor = RayExecutor(num_workers=2)
        executor.start()
        return executor.run(lambda: ray.util.get_current_placement_group().id)

    group = ray.util.placement_group([{"CPU": 1}] * 4)
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    assert ray.get(trial.options(scheduling_strategy=inside).remote()) == [group.id] * 2
    ray.util.remove_placement_group(group)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_failure_is_named(started, is_killed):
    def work():
        rr.init()
        if rr.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if is_killed else {}["column"]
        rr.barrier()

    executor = started(num_workers=2)
    pids = executor.run(os.getpid)
    with pytest.raises(RuntimeError if is_killed else KeyError) as caught:
        executor.run(work)
    text = str(caught.value if is_killed else caught.value.__cause__)
    assert "rank 1 on" in text
    assert ("was lost" if is_killed else "in work") in text
    assert eventually(lambda: not any(map(is_running, pids)))
    with pytest.raises(RuntimeError, match="Call start"):
        executor.run(work)


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"min_workers": 1, "max_workers": 1}])
def test_an_exception_that_cannot_be_unpickled_keeps_its_traceback(started, options):
    class OddError(Exception):
        def __init__(self, text, _):
            super().__init__(text)

    def work():
        raise OddError("bad batch", 1)

    with pytest.raises(RuntimeError, match="OddError: bad batch") as caught:
        started(**options).run(work)
    assert "in work" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "min_workers": 1},
        {"min_workers": 1, "cpus_per_worker": 0},
        {"min_workers": 1, "use_gpu": True, "gpus_per_worker": 0.5},
    ],
)
def test_options_that_do_not_go_together(options):
    with pytest.raises(ValueError, match=r"[Gg]ive"):
        RayExecutor(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 5}, "no room within 1 s for 5 workers, with 1 CPU each.* has 4 CPU"),
        ({"num_hosts": 3}, "for 3 workers on 3 nodes"),
        ({"min_workers": 5, "elastic_timeout": 1}, "of the 5 min_workers"),
    ],
)
def test_too_few_slots(options, message):
    executor = RayExecutor(RayExecutor.create_settings(placement_group_timeout_s=1), **options)
    with pytest.raises(RuntimeError, match=message):
        executor.start() or executor.run(print)


def test_an_elastic_job_survives_a_killed_actor_and_replaces_it(started, tmp_path):
    def work():
        rr.init()
        assert list(map(int, ray.get_gpu_ids())) == [rr.local_rank()]
        state = rr.elastic.ObjectState(sizes=[], total=np.zeros(1))

        @rr.elastic.run
        def train(state):
            while 2 not in state.sizes or state.sizes[-1] != 3:
                if len(state.sizes) == 5 and rr.rank() == 0 and not (tmp_path / "done").exists():
                    (tmp_path / "done").touch()
                    ray.kill(ray.get_runtime_context().current_actor)
                    signal.pause()
                state.total += rr.allreduce(np.ones(1), op=rr.Sum)
                state.sizes.append(rr.size())
                state.commit()
                time.sleep(0.05)

        train(state)
        return rr.rank(), state.sizes, state.total[0]

    results = started(min_workers=2, max_workers=3, use_gpu=True).run(work)
    sizes = results[0][1]
    assert results == [(rank, sizes, sum(sizes)) for rank in range(3)]
    assert sizes[:6] == [3, 3, 3, 3, 3, 2]


def test_an_exception_ends_an_elastic_job(started):
    def work():
        rr.init()

        @rr.elastic.run
        def train(state):
            assert rr.rank() != 1, "bad batch"
            rr.barrier()

        train(rr.elastic.ObjectState())

    with pytest.raises(AssertionError, match="bad batch") as caught:
        started(min_workers=2).run(work)
    assert "from rank 1" in str(caught.value.__cause__)
