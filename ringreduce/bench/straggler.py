"""Compares the training modes on handwritten digits, with one slow rank."""

import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import ringreduce as rr
from ringreduce.bench.measurements import Row
from ringreduce.bench.timing import median_ratio
from ringreduce.core.tensors.arrays import Array
from ringreduce.training.gradients.checksums import checksums

_GOAL = 0.95  # This share of the test images must be classified correctly.
_HIDDEN, _BATCH, _LEARNING_RATE = 64, 32, 0.5
_UPDATES_AT_A_TIME, _MOST_UPDATES = 100, 3000


class _Data(NamedTuple):
    train_images: Array
    test_images: Array
    train_labels: Array
    test_labels: Array


class _Run(NamedTuple):
    updates_s: float
    goal_s: float
    goal_updates: int
    dropped_share: float
    wrong: int


def measure(step_seconds: float, slowdown: float, rounds: int) -> Iterator[Row]:
    data, size = _load(), rr.size()
    pause = step_seconds * (slowdown if rr.rank() == size - 1 else 1)
    modes = {
        "default": (size, 0),
        "backup": (max(1, size - 1), 0),
        # This much staleness lets the slow rank's gradients count.
        "async": (1, int(size * slowdown)),
    }
    runs: dict[str, list[_Run]] = {mode: [] for mode in modes}
    for seed in range(rounds):
        for mode in np.roll(list(modes), seed).tolist():
            runs[mode].append(_train(data, pause, seed, *modes[mode]))

    def column(mode: str, field: str) -> list[float]:
        return [getattr(run, field) for run in runs[mode]]

    for mode, (replicas, staleness) in modes.items():
        yield {
            "mode": mode,
            "replicas": replicas,
            "staleness": staleness,
            "updates_s": statistics.median(column(mode, "updates_s")),
            "rate_gain": median_ratio(column(mode, "updates_s"), column("default", "updates_s")),
            "goal_updates": statistics.median_low(column(mode, "goal_updates")),
            "goal_s": statistics.median(column(mode, "goal_s")),
            "time_share": median_ratio(column(mode, "goal_s"), column("default", "goal_s")),
            "dropped_share": statistics.median(column(mode, "dropped_share")),
            "wrong": sum(run.wrong for run in runs[mode]),
        }


def _load() -> _Data:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    images = np.c_[images / 16, np.ones(len(images))].astype(np.float32)  # The ones act as a bias.
    return _Data(*train_test_split(images, labels, stratify=labels, random_state=0))


def _train(data: _Data, pause: float, seed: int, replicas: int, staleness: int) -> _Run:
    """Rank 0 keeps its weights after each step, and scores them while the clock is stopped."""
    rng = np.random.default_rng([seed, rr.rank()])
    shapes = (data.train_images.shape[1], _HIDDEN), (_HIDDEN, 10)
    weights = [rng.normal(0, 0.125, shape).astype(np.float32) for shape in shapes]
    rr.broadcast_parameters(weights)
    optimizer = rr.DistributedOptimizer(
        rr.optim.SGD(weights, _LEARNING_RATE),
        replicas_to_aggregate=replicas,
        max_staleness=staleness,
    )
    seconds, calls, reached = 0.0, 0, None
    while reached is None and optimizer.global_step < _MOST_UPDATES:
        history, last = [], optimizer.global_step + _UPDATES_AT_A_TIME
        rr.barrier()
        start = time.perf_counter() - seconds
        while optimizer.global_step < last:
            batch = rng.choice(len(data.train_labels), _BATCH)
            time.sleep(pause)
            optimizer.step(_gradients(weights, data.train_images[batch], data.train_labels[batch]))
            calls += 1
            if rr.rank() == 0:
                now = time.perf_counter() - start
                history.append((now, optimizer.global_step, [each.copy() for each in weights]))
        optimizer.flush()
        seconds = time.perf_counter() - start
        good = (when[:2] for when in history if _accuracy(when[2], data) >= _GOAL)
        reached = rr.broadcast_object(next(good, None))
    goal_seconds, goal_updates = reached or (float("inf"), _MOST_UPDATES)
    return _Run(
        optimizer.global_step / seconds,
        goal_seconds,
        goal_updates,
        optimizer.dropped_gradients / int(rr.allreduce(calls, op=rr.Sum)),
        len(set(map(tuple, rr.allgather_object(checksums(weights))))) - 1,
    )


def _gradients(weights: list[Array], images: Array, labels: Array) -> list[Any]:
    """Return the gradients of the mean cross-entropy."""
    hidden = np.maximum(images @ weights[0], 0)
    scores = hidden @ weights[1]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
    return [images.T @ (error @ weights[1].T * (hidden > 0)), hidden.T @ error]


def _accuracy(weights: list[Array], data: _Data) -> float:
    scores = np.maximum(data.test_images @ weights[0], 0) @ weights[1]
    return float(np.mean(scores.argmax(axis=1) == data.test_labels))
