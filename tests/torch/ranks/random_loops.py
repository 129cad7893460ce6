"""Random training loops that mix every habit, run on the ranks and by one plain process.

A loop is drawn from a seed alone, so all ranks draw the same. It keeps to the documented rules.
"""

import contextlib
import random
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringreduce.torch as hvd

from support import RANK, SIZE

NAMES = ["vector", "matrix", "scalar", "complex", "table"]
FLAT = ["vector", "scalar"]
CLEARINGS = ["optimizer", "optimizer in place", "model", "model in place", "data"]


@dataclass
class Loop:
    mode: str
    options: dict
    groups: list  # the names of each optimizer's parameters
    is_flat: bool
    actions: list = field(default_factory=list)  # each a name, the ranks that run it, and details
    may_warn: bool = False


def draw(seed):
    rng = random.Random(seed)
    mode = rng.choice(["Average", "Sum", "samples"])
    options = {
        "op": hvd.Sum if mode == "Sum" else hvd.Average,
        "backward_passes_per_step": rng.choice([1, 1, 2, 3]),
        "compression": rng.choice([hvd.Compression.none] * 3 + [hvd.Compression.fp16]),
        "gradient_predivide_factor": 1 if mode == "Sum" else rng.choice([1, 1, 4]),
        "sparse_as_dense": rng.random() < 0.2,
        "skip_nonfinite": rng.random() < 0.2,
    }
    groups = [rng.sample(NAMES, rng.randint(1, len(NAMES))) for _ in range(rng.randint(1, 3))]
    loop = Loop(mode, options, groups, is_flat=rng.random() < 0.25)
    ranks, ending = list(range(SIZE)), "step"
    for _ in range(rng.randint(1, 4)):
        ranks, ending = _Window(rng, loop, ranks, ending).draw()
    loop.actions += [("step", ranks, rng.sample(range(len(groups)), len(groups)), False)]
    return loop


class _Window:
    """From one clearing of the gradients to the next."""

    def __init__(self, rng, loop, ranks, last_ending):
        self.rng, self.loop, self.ranks, self.last_ending = rng, loop, ranks, last_ending
        self.names = sorted({name for group in loop.groups for name in group})
        self.period = loop.options["backward_passes_per_step"]
        self.busy = ranks[:-1] if len(ranks) > 1 and rng.random() < 0.15 else ranks
        self.may_be_reduced = self.is_reduced = self.has_local = self.by_hand = False
        self.full_passes = 0  # in a row, that reached every optimizer
        self.only_passes = False  # until the next reduction that is sure

    def add(self, name, *details, ranks=None):
        self.loop.actions.append((name, ranks or self.busy, *details))

    def draw(self):
        rng = self.rng
        self.clear()
        has_left = False
        for _ in range(rng.randint(1, 5)):
            rng.choice(
                [self.backward] * 4 + [self.probe, self.set_by_hand, self.scale, self.clip]
            )()
            if rng.random() < 0.08 and self.busy == self.ranks:
                self.synchronize()
            if (
                rng.random() < 0.06
                and self.busy == self.ranks != self.ranks[:1]
                and not self.by_hand
            ):
                self.ranks = self.busy = [
                    r for r in self.ranks if r != rng.choice(self.ranks)
                ] or self.ranks
                has_left = self.only_passes = True
                self.full_passes = -100
        if not has_left and self.busy == self.ranks and rng.random() < 0.15:
            return self.ranks, "discard reduced" if self.is_reduced else "discard"
        order = rng.sample(range(len(self.loop.groups)), len(self.loop.groups))
        self.add("step", order, not self.loop.is_flat and rng.random() < 0.2, ranks=self.ranks)
        return self.ranks, "step"

    def clear(self):
        choices = CLEARINGS + ["never"] * (self.loop.mode != "samples")
        if self.last_ending != "step":  # Only the optimizer can tell a rank that has no gradients.
            is_visible = self.last_ending == "discard reduced" and self.loop.mode != "samples"
            choices = CLEARINGS[: 4 if is_visible else 2]
        if self.loop.is_flat:
            choices = [each for each in choices if each not in ("optimizer", "model")]
        how = self.rng.choice(choices)
        self.add("clear", how, ranks=self.ranks)
        is_seen = self.last_ending == "step" or "optimizer" in how
        self.only_passes = how in ("never", "data") or not is_seen

    def backward(self):
        rng, is_full = self.rng, self.rng.random() < 0.5
        reached = {r: rng.sample(self.names, rng.randint(1, len(self.names))) for r in self.busy}
        if is_full:
            reached[rng.choice(self.busy)] = self.names
        samples = {rank: rng.choice([0, 1, 2, 5]) for rank in self.busy}
        samples[rng.choice(self.busy)] += 1
        is_local = rng.random() < 0.3
        way = rng.choice(["plain"] * 3 + ["twice", "inputs", "dense table"])
        self.add("backward", reached, samples, is_local, way, rng.random())
        self.may_be_reduced |= not is_local
        if not is_local:
            self.full_passes = self.full_passes + 1 if is_full else -100
        is_due = self.period == 1 or (self.full_passes > 0 and self.full_passes % self.period == 0)
        self.is_reduced = is_due and not is_local and (is_full or not self.by_hand)
        self.is_reduced &= is_full or not self.only_passes
        self.has_local = not self.is_reduced
        if self.is_reduced:
            self.only_passes = self.by_hand = False
            self.add("check")

    def probe(self):
        self.add("probe", self.rng.sample(self.names, 1), ranks=self.rng.sample(self.busy, 1))

    def is_even(self):
        return self.loop.mode == "Average" and len(self.busy) == SIZE

    def set_by_hand(self):
        rng, is_weighted = self.rng, self.loop.mode == "samples"
        if self.only_passes or is_weighted or (self.may_be_reduced and not self.is_even()):
            return
        names = [name for name in self.names if name != "table"]
        reached = {rank: rng.sample(names, rng.randint(0, len(names))) for rank in self.busy}
        way = rng.choice(["in place"] + ["replace"] * (not self.loop.is_flat))
        self.add("by_hand", reached, way, rng.random())
        self.loop.may_warn |= self.has_local or way == "in place"
        self.is_reduced, self.by_hand = False, True

    def scale(self):
        if self.only_passes or (self.may_be_reduced and not self.is_reduced):
            return
        self.add("scale", self.rng.choice(["in place"] + ["replace"] * (not self.loop.is_flat)))
        self.loop.may_warn |= self.has_local or self.by_hand

    def clip(self):
        if not self.is_reduced and self.busy == self.ranks:
            self.synchronize()
        if self.is_reduced:
            self.add("clip")

    def synchronize(self):
        self.add("synchronize")
        self.add("check")
        self.may_be_reduced = self.is_reduced = True
        self.has_local = self.only_passes = self.by_hand = False


class Program:
    """A loop as a user would write it for one process, whose batch is that of all the ranks."""

    def __init__(self, loop):
        self.loop, self.seen, self.samples = loop, [], 0
        shapes = {"vector": [3], "matrix": [2, 3], "scalar": [], "complex": [2], "table": [4, 2]}
        self.params = {}
        for name in sorted({name for group in loop.groups for name in group}):
            start = torch.linspace(0.1, 0.9, torch.Size(shapes[name]).numel()).reshape(shapes[name])
            self.params[name] = nn.Parameter(start * (1 + 0.5j) if name == "complex" else start)
        self.optimizers = [self.optimizer(group) for group in loop.groups]
        self.flat, self.views = torch.zeros(4), {}
        if loop.is_flat:
            views = dict(zip(FLAT, [self.flat[:3], self.flat[3]], strict=True))
            self.views = {name: view for name, view in views.items() if name in self.params}
        for name, view in self.views.items():
            self.params[name].grad = view

    def optimizer(self, names):
        # Weight decay shows whether a gradient is None or zeros.
        groups = [{"params": [self.params[n]], "weight_decay": 0.1 * (n != "table")} for n in names]
        return torch.optim.SGD(groups, lr=0.02, foreach=False)

    def run(self):
        for number, (name, ranks, *details) in enumerate(self.loop.actions):
            if self.takes_part(ranks):
                self.number, self.ranks = number, ranks
                getattr(self, name)(*details)
        return self

    def takes_part(self, ranks):
        return True

    def own_ranks(self):
        return self.ranks

    def weights(self, samples):
        """Of each rank's loss in this program's."""
        if self.loop.mode != "samples":
            return dict.fromkeys(self.ranks, 1 if self.loop.mode == "Sum" else 1 / SIZE)
        before, self.samples = self.samples, self.samples + sum(samples.values())
        self.scale("in place", before / self.samples if before else 1)
        return {rank: count / self.samples for rank, count in samples.items()}

    def loss(self, names, rank, salt, dense_table=False):
        total = 0
        for name in names:
            param, factor = self.params[name], 1 + salt + rank + len(name) / 7
            if name == "table" and not dense_table:
                param = nn.functional.embedding(torch.tensor([rank % 4, 1]), param, sparse=True)
            elif name == "complex":
                param = ((param.conj() if rank % 2 else param) * (1 + 2j)).real
            total = total + (param * factor).sin().sum()
        return total

    def backward(self, reached, samples, is_local, way, salt):
        weights, total = self.weights(samples), 0
        for rank in self.own_ranks():

            def loss(scale, rank=rank):
                return scale * self.loss(reached[rank], rank, salt, way == "dense table")

            scale = torch.tensor(float(weights[rank]), requires_grad=True)
            for _ in range(2 * (way == "twice")):  # Each runs a backward pass inside the outer one.
                total = total + checkpoint(loss, scale, use_reentrant=True)
            total = total + loss(scale)
        with self.not_syncing(is_local):
            total.backward(inputs=list(self.params.values()) if way == "inputs" else None)

    def not_syncing(self, is_local):
        return contextlib.nullcontext()

    def probe(self, names):
        torch.autograd.grad(self.loss(names, 0, 0), [self.params[name] for name in names])

    def by_hand(self, reached, way, salt):
        weights = self.weights({})
        for rank, name in [(r, each) for r in self.own_ranks() for each in reached[r]]:
            param = self.params[name]
            (grad,) = torch.autograd.grad(weights[rank] * self.loss([name], rank, salt), param)
            if param.grad is None or way == "replace":
                param.grad = grad if param.grad is None else param.grad + grad
            else:
                param.grad += grad

    def with_gradients(self):
        return {name: param for name, param in self.params.items() if param.grad is not None}

    def scale(self, way, factor=0.5):
        for param in self.with_gradients().values():
            param.grad = param.grad * factor if way == "replace" else param.grad.mul_(factor)

    def clip(self):
        real = [p for name, p in self.with_gradients().items() if name not in ("complex", "table")]
        nn.utils.clip_grad_norm_(real, 0.5)

    def clear(self, how):
        self.samples = 0
        for optimizer in self.optimizers if "optimizer" in how else ():
            optimizer.zero_grad(set_to_none="in place" not in how)
        for name, param in self.with_gradients().items():
            if how == "model":
                param.grad = None
            elif how == "model in place":
                (self.flat if name in self.views else param.grad).zero_()
            elif how == "data":
                (param.grad if param.grad.is_sparse else param.grad.data).zero_()

    def synchronize(self):
        pass

    def check(self):
        grads = {name: p.grad.to_dense().clone() for name, p in self.with_gradients().items()}
        self.seen.append((self.number, grads))

    def step(self, order, clears_at_once):
        self.samples = 0
        for index in order:
            self.step_one(self.optimizers[index])
        for optimizer in self.optimizers if clears_at_once else ():
            optimizer.zero_grad()

    def step_one(self, optimizer):
        optimizer.step()


class RankProgram(Program):
    """The same loop on one rank. One that has no more actions joins."""

    def optimizer(self, names):
        return hvd.DistributedOptimizer(super().optimizer(names), **self.loop.options)

    def run(self):
        super().run()
        self.kept_views = all(self.params[name].grad is view for name, view in self.views.items())
        self.optimizers[0].join(*self.optimizers[1:])
        return self

    def takes_part(self, ranks):
        return RANK in ranks

    def own_ranks(self):
        return [RANK]

    def weights(self, samples):
        for optimizer in self.optimizers if self.loop.mode == "samples" else ():
            optimizer.set_samples(samples[RANK])
        return {RANK: 1}

    @contextlib.contextmanager
    def not_syncing(self, is_local):
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers if is_local else ():
                stack.enter_context(optimizer.no_sync())
            yield

    def synchronize(self):
        for optimizer in self.optimizers:
            optimizer.synchronize()

    def step_one(self, optimizer):
        with optimizer.skip_synchronize():
            optimizer.step()
