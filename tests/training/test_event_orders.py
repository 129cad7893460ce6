"""Walks every order of a training loop's events, on simulated ranks and in a model of one process.

The loop has two optimizers: the first has the parameters x and y, and the second has z.
"""

import itertools

import pytest

from ringreduce.core.ops import Average, Sum
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.training.passes.account import Account
from ringreduce.training.passes.tracker import Tracker

from jobs import thorough
from simulation import Gradients, Job

PLACES = {"x": (0, 1), "y": (0, 2), "z": (1, 1)}  # the optimizer, and the bit there
# What a pass reaches, in order, on the first rank and on the others.
PASSES = {
    "pass": ("zyx", "zyx"),
    "branching pass": ("yxzy", "x"),
    "partial pass": ("y", "y"),
    "local pass": ("zyx", "zyx"),
    "local branching pass": ("z", "y"),
    "pass without the last rank": ("zyx", "zyx"),
}
OTHERS = [
    "halve",
    "add by hand",
    "clear",
    "clear in place",
    "zero_grad",
    "synchronize",
    "step",
    "join",
]
EVENTS = [*PASSES, *OTHERS]
# Buckets exist only after a first update, whose gradients are then left for the walk to deal with.
START = ("pass", "step")


def gradient(time, rank, name):
    return (1 + rank) ** 2 * (2 + time) + 7 * "xyz".index(name)


def samples(time, rank):
    return 1 + (time + 2 * rank) % 3


class UndefinedError(Exception):
    """The documentation promises nothing for this order."""


class OneProcess:
    """Runs the loop on the joined batch. It also knows what the documented rules leave open."""

    def __init__(self, size, mode, period):
        self.size, self.mode, self.period = size, mode, period
        self.active = list(range(size))
        self.grads = {}
        self.updates, self.promised = [], {}  # the gradients at each step, and after some events
        self.may_warn = self.may_differ = False
        self.is_left_over = self.is_uneven = False
        self.has_own_zeros = False  # a rank has cleared gradients that the others never had
        self.awaits = None  # only these events can come next
        self.unreported = set()  # what the program has done to gradients since it last called us
        self.end_window()

    def end_window(self):
        self.samples, self.passes, self.has_changed_left_over = 0, [0, 0], False
        self.has_reduced = self.is_local = self.has_branched = self.has_changed_local = False
        self.is_synchronized = False

    def run(self, time, event):
        if self.awaits and event not in self.awaits:
            raise UndefinedError
        if event in PASSES:
            self.backward(time, event)
        else:
            getattr(self, event.replace(" ", "_"))(time)
        is_unreported = event in ("halve", "add by hand", "clear", "clear in place")
        self.unreported = self.unreported | {event} if is_unreported else set()

    def backward(self, time, event):
        ranks = self.active
        if "without" in event:
            # A rank may sit out only if no pass of its own has been reduced.
            if self.has_reduced or len(ranks) < self.size:
                raise UndefinedError
            ranks, self.awaits = ranks[:-1], ("step", "synchronize")
        weights = dict.fromkeys(ranks, 1 if self.mode == "Sum" else 1 / self.size)
        if self.mode == "samples":
            before = self.samples
            self.samples += sum(samples(time, rank) for rank in ranks)
            weights = {rank: samples(time, rank) / self.samples for rank in ranks}
            self.scale(before / self.samples if before else 1)
        reached = set()
        for rank in ranks:
            for name in PASSES[event][rank > 0]:
                added = weights[rank] * gradient(time, rank, name)
                self.grads[name] = self.grads.get(name, 0) + added
                reached.add(PLACES[name][0])
        self.is_local = True
        self.has_branched |= event not in ("pass", "local pass")
        for optimizer in reached if "local" not in event else ():
            self.passes[optimizer] = (self.passes[optimizer] + 1) % self.period
            self.is_local &= self.passes[optimizer] > 0
        if not self.is_local and "without" not in event:
            self.has_reduced = True
            self.reduce(time)
        self.is_left_over &= not (event == "pass" and not self.is_local)

    def reduce(self, time):
        self.may_differ |= self.has_changed_local and len(self.active) < self.size
        self.is_local, self.awaits, self.has_own_zeros = False, None, False
        self.is_uneven = self.mode == "Sum" or len(self.active) < self.size
        self.promised[time] = dict(self.grads)

    def scale(self, factor):
        self.grads = {name: value * factor for name, value in self.grads.items()}

    def halve(self, time):
        # A change to what a step has left makes that each rank's own.
        if self.is_left_over and (self.is_uneven or len(self.active) < self.size):
            raise UndefinedError
        self.has_changed_left_over |= self.is_left_over
        self.may_warn |= self.is_local
        self.has_changed_local |= self.is_local
        self.scale(0.5)

    def add_by_hand(self, time):
        has_left = len(self.active) < self.size
        if self.mode == "samples" or has_left or (self.is_left_over and self.is_uneven):
            raise UndefinedError
        # Clearing and then writing looks the same as changing.
        was_cleared = bool(self.unreported & {"clear", "clear in place"})
        if was_cleared and self.period > 1 and self.was_accumulating:
            raise UndefinedError
        self.has_reduced |= was_cleared and self.was_accumulating
        self.may_warn |= self.is_local or (was_cleared and self.was_accumulating)
        self.may_differ |= self.is_uneven and ("x" in self.grads or was_cleared)
        total = sum(gradient(time, rank, "x") for rank in self.active)
        self.grads["x"] = self.grads.get("x", 0) + total / (1 if self.mode == "Sum" else self.size)

    def clear(self, time):
        self.clear_in_place(time)
        self.grads, self.has_own_zeros = {}, False

    def clear_in_place(self, time):
        # A rank cannot see that an optimizer's gradients were cleared if it had none of them.
        if self.has_branched and (self.mode == "samples" or self.period > 1):
            raise UndefinedError
        if not self.unreported & {"clear", "clear in place"}:
            self.was_accumulating = self.is_local or self.has_reduced or any(self.passes)
            self.had_result = self.is_synchronized and bool(self.grads)
        self.has_own_zeros |= self.is_local and self.has_branched
        self.scale(0)
        self.end_window()
        self.is_left_over = False

    def zero_grad(self, time):
        self.grads, self.is_left_over = {}, False
        self.has_own_zeros = False
        self.end_window()

    def synchronize(self, time):
        self.reduce(time)
        self.is_synchronized = True

    def step(self, time):
        self.reduce(time)
        self.updates.append(self.promised.pop(time))
        self.end_window()
        self.is_left_over = True

    def join(self, time):
        # Of gradients that were changed by hand, only new ones are sure to be handed over.
        is_written = self.unreported == {"clear", "add by hand"}
        is_new = is_written and not (self.was_accumulating or self.had_result)
        is_changed = "add by hand" in self.unreported or self.has_changed_left_over
        if len(self.active) == 1 or (is_changed and not is_new) or self.has_own_zeros:
            raise UndefinedError
        self.active.pop()
        if self.is_local or is_new:  # These go into the next reduction, whatever comes before it.
            self.awaits = ("pass", "local pass", "synchronize", "step")


class Rank:
    """Reports the loop's events as a front end does."""

    def __init__(self, peers, mode, period):
        self.peers, self.mode, self.tracker = peers, mode, Tracker()
        how = Arithmetic(Sum if mode == "Sum" else Average)
        self.accounts = [Account(Gradients(count), how, period, False) for count in (2, 1)]
        for number, account in enumerate(self.accounts):
            account.key = str(number)
            self.tracker.accounts[account.key] = account
        self.updates, self.seen = [], {}

    def grads(self, optimizers=(0, 1)):
        found = {
            n: self.accounts[o].gradients.values.get(b)
            for n, (o, b) in PLACES.items()
            if o in optimizers
        }
        return {name: value.item() for name, value in found.items() if value is not None}

    def run(self, events):
        rank, last = self.peers.rank, self.peers.size - 1
        for time, event in enumerate(events):
            if event == "join":
                if rank == last:
                    break
                last -= 1
            elif event not in PASSES:
                getattr(self, event.replace(" ", "_"))(time)
            elif rank < last or "without" not in event:
                self.backward(time, event)
            self.seen[time] = self.grads()
        while not self.peers.job.join(rank, self.tracker.has_passes_to_give(self.peers)):
            self.tracker.serve(self.peers)

    def backward(self, time, event):
        rank = self.peers.rank
        for account in self.accounts:
            account.book.syncs = "local" not in event
            if self.mode == "samples":
                account.book.samples.announced = samples(time, rank)
        for name in PASSES[event][rank > 0]:
            account, bit = self.accounts[PLACES[name][0]], PLACES[name][1]
            weight = 1
            if bit & account.watched:
                weight = self.tracker.gradient_ready(self.peers, account, bit)
            account.gradients.add(bit, weight * gradient(time, rank, name))
        self.tracker.pass_ended(self.peers)
        for account in self.accounts:
            account.book.syncs = True

    def halve(self, time, factor=0.5):
        for account in self.accounts:
            account.gradients.scale(-1, factor)
            account.gradients.touched = -1

    def add_by_hand(self, time):
        self.accounts[0].gradients.add(1, gradient(time, self.peers.rank, "x"))

    def clear(self, time):
        for account in self.accounts:
            account.gradients.values, account.gradients.touched = {}, -1

    def clear_in_place(self, time):
        self.halve(time, 0)

    def zero_grad(self, time):
        self.tracker.catch_up(self.peers)
        for account in self.accounts:
            account.book.zeroed()
        self.clear(time)

    def synchronize(self, time):
        for account in self.accounts:
            self.tracker.settle(self.peers, [account])

    def step(self, time):
        self.updates.append({})
        for number, account in enumerate(self.accounts):
            self.tracker.settle(self.peers, [account])
            self.updates[-1] |= self.grads([number])
            account.book.stepped(account.key, account.gradients.owned, ends_window=True)
            account.global_step += 1


def is_close(found, expected):
    return found.keys() == expected.keys() and all(
        abs(found[k] - expected[k]) < 1e-9 for k in found
    )


def check(events, size, mode, period):
    """Returns whether anything is promised for this order."""
    alone = OneProcess(size, mode, period)
    try:
        for time, event in enumerate(events):
            alone.run(time, event)
    except UndefinedError:
        return False
    job, ranks = Job(size), []

    def program(peers):
        ranks.append(Rank(peers, mode, period))
        ranks[-1].run(events)

    job.run(program)
    assert alone.may_warn or alone.may_differ or not job.notices
    for rank in ranks:
        assert rank.updates == ranks[0].updates[: len(rank.updates)]
    is_right = all(map(is_close, ranks[0].updates, alone.updates))
    is_told = alone.may_differ and any("may differ" in each for each in job.notices)
    assert is_right or is_told, (ranks[0].updates, alone.updates)
    for time, expected in alone.promised.items() if not is_told else ():
        found = ranks[0].seen[time]
        assert is_close(found, expected) or "add by hand" in events, (time, found, expected)
    return True


@pytest.mark.parametrize(
    ("size", "mode", "period", "depth"),
    [
        (2, "Average", 1, 3),
        (3, "Sum", 2, 3),
        (3, "samples", 1, 3),
        *(
            thorough(*each, 4)
            for each in itertools.product([2, 3], ["Average", "Sum", "samples"], [1, 2])
        ),
    ],
)
def test_every_order(size, mode, period, depth):
    checked = 0
    for order in itertools.product(EVENTS, repeat=depth):
        try:
            checked += check((*START, *order, "step"), size, mode, period)
        except Exception as error:
            raise AssertionError(order) from error
    assert checked > len(EVENTS) ** depth / 3
