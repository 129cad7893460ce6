"""Whole programs with backup workers and bounded staleness."""

import json
import re

import pytest

from jobs import BIN, ringrun, run, run_program

DIGITS = """
    from digits import evaluate, gradients, initial_params, load_data
    rr.init()
    images, test_images, labels, test_labels = load_data()

    class Recording(rr.optim.SGD):
        def step(self, grads):
            self.log.append((self.global_step, np.flatnonzero(grads["tag"]).tolist()))
            super().step(grads)

    def optimizer(kind):
        params = {k: v.astype(float) for k, v in initial_params(np.random.default_rng(0)).items()}
        return kind(params | {"tag": np.zeros(4 * 1000)}, lr=lambda step: 0.3 / (1 + step / 300))

    for replicas, staleness, steps in [(4, 0, 400), (3, 0, 500), (1, 8, 1000)]:
        sgd, rng, calls = optimizer(Recording), np.random.default_rng(rr.rank()), {}
        sgd.log = []
        opt = rr.DistributedOptimizer(sgd, replicas_to_aggregate=replicas, max_staleness=staleness)
        while opt.global_step < steps:
            # Each gradient has a place of its own in one more parameter, which shows its update.
            tag, batch = 4 * len(calls) + rr.rank(), rng.choice(len(labels), 64)
            calls[tag] = opt.global_step, batch
            time.sleep(0.01 if rr.rank() == 3 else 0.002)
            grads = gradients(sgd.params, images[batch], labels[batch])
            opt.step(grads | {"tag": 1.0 * (np.arange(4000) == tag)})
        opt.flush()  # which, unlike join, copies nothing
        assert [step for step, _ in sgd.log] == list(range(opt.global_step))
        assert steps <= opt.global_step < steps + (4 if staleness else 1)
        assert len(set(rr.allgather_object(b"".join(map(bytes, sgd.params.values()))))) == 1
        assert evaluate(sgd.params, test_images, test_labels)[1] >= 0.95

        calls = {tag: call for each in rr.allgather_object(calls) for tag, call in each.items()}
        used = [tag for _, tags in sgd.log for tag in tags]
        assert len(used) == len(set(used)) == len(calls) - opt.dropped_gradients
        alone, history = optimizer(rr.optim.SGD), {}
        for step, tags in sgd.log if rr.rank() == 0 else ():
            assert len(tags) >= replicas and all(step - calls[t][0] <= staleness for t in tags)
            history[step] = {key: array.copy() for key, array in alone.params.items()}
            parts = [gradients(history[s], images[b], labels[b]) for s, b in map(calls.get, tags)]
            alone.step({key: np.mean([part[key] for part in parts], 0) for key in parts[0]})
        for key in ("w1", "b1", "w2", "b2") if rr.rank() == 0 else ():
            np.testing.assert_allclose(sgd.params[key], alone.params[key], rtol=0, atol=1e-9)
        opt.join()
"""


@pytest.mark.thorough
def test_each_mode_learns_digits_past_a_slow_rank_and_can_be_replayed():
    run_program(DIGITS, 4, PYTHONPATH="examples").succeeded()


@pytest.mark.thorough
def test_a_rank_that_starts_ten_seconds_late_holds_nobody_up():
    source = """
        rr.init()
        w = np.zeros(100)
        opt = rr.DistributedOptimizer(rr.optim.SGD([w], lr=1), replicas_to_aggregate=3)
        done = rr.allreduce_async(0) if rr.rank() == 3 else None
        if done:
            time.sleep(10)
            rr.synchronize(done)  # the others could not get there if they needed this rank's steps
        while opt.global_step < 200:
            opt.step([np.ones(100)])
        done or rr.allreduce(0)
        opt.join()
        assert (opt.global_step, opt.dropped_gradients) == (200, 1) and np.allclose(w, -200)
    """
    assert re.search(
        r"rank 3 on \S+ is too slow", run_program(source, 4, "mpich").succeeded().stderr
    )


@pytest.mark.parametrize(
    ("absence", "message"),
    [
        ("rr.barrier()", r"StallError: .*optimizer.step\(\).*ranks 1, 2 on \S+ did not call step"),
        ("os.kill(os.getpid(), 19)", r"StallError: .*optimizer.step\(\).* does not answer"),
        ("sys.exit()", r"RankLostError: rank 0 .* has exited.*optimizer.join\(\)"),
    ],
)
def test_a_quorum_that_never_comes_is_explained(absence, message):
    source = f"""
        os.environ["RINGREDUCE_TIMEOUT"] = "2" if os.environ["OMPI_COMM_WORLD_RANK"] == "0" else "0"
        rr.init()
        opt = rr.DistributedOptimizer(rr.optim.SGD([np.zeros(1)], lr=1), replicas_to_aggregate=2)
        if rr.rank():
            time.sleep(0.5)
            {absence}
        opt.step([[1.0]])
    """
    assert re.search(message, run_program(source, 3).failed().stderr)


@pytest.mark.thorough
def test_the_example_runs():
    options = ["--replicas-to-aggregate", 1, "--max-staleness", 16]
    result = run([*ringrun(4), "python", "examples/straggler_digits.py", *options]).succeeded()
    step, accuracy = re.findall(r"global step +(\d+) .* accuracy (.*)%", result.stdout)[-1]
    assert 600 <= int(step) < 604
    assert float(accuracy) >= 90


def test_the_benchmark_runs():
    options = ["-np", 2, "--step-ms", 1, "--slowdown", 2, "--rounds", 1, "--json"]
    result = run([BIN / "ringreduce", "bench", "straggler", *options]).succeeded()
    rows = json.loads(result.stdout)["rows"]
    assert [(row["mode"], row["wrong"]) for row in rows] == [
        ("default", 0),
        ("backup", 0),
        ("async", 0),
    ]
    assert all(0 < row["goal_updates"] < 3000 for row in rows)
