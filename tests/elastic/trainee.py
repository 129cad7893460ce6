"""A worker for test_chaos.py, which is killed or frozen at a moment that its seed gives.

It prints its final weights, and the samples of every update in the committed history.
"""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

FRAMEWORK, SEED = sys.argv[1], int(sys.argv[2])
WORKER = int(os.environ.get("_RINGREDUCE_WORKER", "-1").split()[0])
LUCK = random.Random(f"{SEED} {WORKER}")
# One of the first two workers always lives, and so do all from the ninth on.
IS_MORTAL = 0 <= WORKER < 8 and WORKER != SEED % 2
IS_LATE = WORKER >= 4  # These start with other weights, which must never be used.
SAMPLES, BATCH, EPOCHS = 97 + SEED % 7, 1 + SEED % 3, 5 + SEED % 3 * 5
PAUSE = 0.12 if FRAMEWORK == "torch" else 0.03  # Newcomers need time to import it.


def meet_fate(seconds):
    name = "STOP" if LUCK.random() < 0.15 else "KILL"
    script = f"sleep {seconds:.3f}; kill -{name} {os.getpid()}"
    return subprocess.Popen(
        ["sh", "-c", script], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )


def take_risk(chance):
    if IS_MORTAL and LUCK.random() < chance:
        meet_fate(0).wait()


if IS_MORTAL and LUCK.random() < 0.05:
    meet_fate(LUCK.uniform(0, 0.5))

import numpy as np  # noqa: E402

import ringreduce as rr  # noqa: E402

X = np.random.default_rng(0).normal(size=(SAMPLES, 3000)) / 50
Y = np.sin(np.arange(SAMPLES))


class Hazard:
    """A commit reads this, and a sync or a restore loads it."""

    def state_dict(self):
        take_risk(0.002)
        return {}

    def load_state_dict(self, _):
        take_risk(0.05)


def with_numpy(wrap):
    params = {
        "idle": np.zeros(70_000),
        "w": np.random.default_rng(max(WORKER, 0)).normal(size=3000) * IS_LATE,
    }
    optimizer = wrap(rr.optim.Adam(params, lr=0.01), sharded=SEED % 3 == 1)

    def step(batch):
        grads = {"w": 2 * X[batch].T @ (X[batch] @ params["w"] - Y[batch]) / len(batch)}
        grads["idle"] = np.full(70_000, Y[batch].mean())  # It is large enough to be split.
        optimizer.step(grads, **{"samples": len(batch)} if WORKER >= 0 else {})

    return (
        rr.elastic.ObjectState,
        {"optimizer": optimizer},
        step,
        lambda: [*params["w"], *params["idle"][::999]],
    )


def with_torch(_):
    import torch

    import ringreduce.torch as hvd

    model = torch.nn.Sequential(torch.nn.Linear(3000, 4), torch.nn.Linear(4, 1)).double()
    generator = torch.Generator().manual_seed(WORKER * IS_LATE)
    for param in model.parameters():
        param.data.normal_(0, 0.1, generator=generator)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    if WORKER >= 0:
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), sharded=SEED % 3 == 1
        )

    def step(batch):
        if WORKER >= 0:
            optimizer.set_samples(len(batch))
        (model(torch.tensor(X[batch]))[:, 0] - torch.tensor(Y[batch])).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    def weights():
        return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()

    held = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return hvd.elastic.TorchState, held, step, weights


@rr.elastic.run
def train(state):
    if IS_MORTAL and not fates and LUCK.random() < 0.8:
        fates.append(meet_fate(LUCK.uniform(0, 4)))
    Path(os.environ["CHAOS_MARK"], "training").touch()
    while state.epoch < EPOCHS:
        share = list(state.sampler)
        for index, start in enumerate(range(0, len(share), BATCH)):
            step(batch := share[start : start + BATCH])
            counts = rr.allreduce(np.bincount(batch, minlength=SAMPLES), op=rr.Sum)
            state.history += ((state.epoch, *np.repeat(range(SAMPLES), counts).tolist()),)
            state.sampler.record_batch(index, len(batch) if SEED % 5 else BATCH)
            time.sleep(PAUSE)
            if index % (1 + SEED // 3 % 3) == 0:
                state.commit()
        state.commit()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        state.commit()


make = {"numpy": with_numpy, "torch": with_torch}[FRAMEWORK]
kind, held, step, weights = make(
    rr.DistributedOptimizer if WORKER >= 0 else lambda plain, **_: plain
)
if WORKER < 0:  # Replay a history in one process, with none of ringreduce's averaging.
    for _, *batch in json.load(sys.stdin):
        step(batch)
    print(json.dumps(weights()))
    sys.exit()

fates = [meet_fate(LUCK.uniform(0, 0.2))] if IS_MORTAL and LUCK.random() < 0.1 else []
rr.init()
sampler = rr.elastic.ElasticSampler(SAMPLES, seed=SEED)
state = kind(**held, sampler=sampler, hazard=Hazard(), history=(), epoch=0)
state.register_reset_callbacks([lambda: take_risk(0.05)])
train(state)
found = {"weights": weights(), "step": state.optimizer.global_step, "history": state.history}
print(json.dumps(found | {"samples": SAMPLES, "epochs": EPOCHS}), "END")
