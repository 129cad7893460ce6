"""LOOP_SEEDS=0:10000 runs more of them, and LOOP_SEEDS=17:18 a single one."""

import gc
import os

import torch

import ringreduce.torch as hvd
from ringreduce.training.passes import buckets
from ringreduce.training.passes.meeting import Meeting

from random_loops import Program, RankProgram, draw
from support import COMM, notices


def faults_of(loop):
    alone = Program(loop).run()
    with notices() as logged:
        ours = RankProgram(loop).run()
    tolerance = 1e-4 if loop.options["compression"] is hvd.Compression.none else 0.03
    expected, steps = dict(alone.seen), sum(action[0] == "step" for action in loop.actions)
    found = [(f"action {number}", grads, expected[number]) for number, grads in ours.seen]
    for what, own, theirs in [*found, ("the end", ours.params, alone.params)]:
        try:
            torch.testing.assert_close(own, theirs, atol=tolerance, rtol=tolerance)
        except AssertionError as error:
            yield f"at {what}: {error}"
    if len(set(COMM.allgather(str([each.tolist() for each in ours.params.values()])))) > 1:
        yield "the ranks differ"
    if {optimizer.global_step for optimizer in ours.optimizers} != {steps}:
        yield "a global step is wrong"
    if not ours.kept_views:
        yield "a gradient is no longer the program's view"
    yield from (each for each in logged if not (loop.may_warn and "not for clipping" in each))


def test_any_sequence_of_habits_equals_one_process(monkeypatch):
    monkeypatch.setattr(buckets, "_BUCKET_BYTES", 1)
    failures = {}
    for seed in range(*map(int, os.environ.get("LOOP_SEEDS", "0:200").split(":"))):
        # All, some or none of the gradients leave while backward() runs.
        monkeypatch.setattr(buckets, "_SMALL_BYTES", [0, 16, 1000][seed % 3])
        monkeypatch.setattr(Meeting, "is_open", lambda _, waits=seed % 5 > 0: waits)
        if seed % 100 == 99:  # Optimizers that await collection take part in every meeting.
            gc.collect()
        try:
            faults = list(faults_of(draw(seed)))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        if faults := [fault for own in COMM.allgather(faults) for fault in own]:
            failures[seed] = faults[0]
    assert not failures, "\n".join(f"seed {seed}: {fault}" for seed, fault in failures.items())
