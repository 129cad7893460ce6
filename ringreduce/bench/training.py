"""Compares training steps: with no communication, with ringreduce and with a peer."""

import statistics
from collections.abc import Callable

import ringreduce as rr
from ringreduce.bench.measurements import Row
from ringreduce.bench.timing import interleave, median_ratio

Step = Callable[[], object]

# The rate is too low to change the weights, whose values could affect the time of a step.
LEARNING_RATE, MOMENTUM = 1e-6, 0.9
PERCEPTRONS = {"wide": (6, 2048), "deep": (100, 64)}  # (layers, width)

_ROUNDS = 21
_BATCH_SECONDS = 0.2


def compare(
    model: str, batch_size: int, alone: Step, ours: Step, peer: Step, finish: Step = lambda: None
) -> Row:
    """`finish` waits for the steps that a GPU has yet to run."""
    rivals = {"alone": alone, "ours": ours, "peer": peer}
    seconds = interleave(rivals, finish, finish, _ROUNDS, _BATCH_SECONDS)

    def added(rival: str) -> float:
        return statistics.median(
            a - b for a, b in zip(seconds[rival], seconds["alone"], strict=True)
        )

    return {
        "model": model,
        "batch": batch_size,
        "samples_s": batch_size * rr.size() / statistics.median(seconds["ours"]),
        "peer_samples_s": batch_size * rr.size() / statistics.median(seconds["peer"]),
        "efficiency": median_ratio(seconds["alone"], seconds["ours"]),
        "peer_efficiency": median_ratio(seconds["alone"], seconds["peer"]),
        "added_ms": 1e3 * added("ours"),
        "peer_added_ms": 1e3 * added("peer"),
        "added_share": added("ours") / added("peer"),
    }
