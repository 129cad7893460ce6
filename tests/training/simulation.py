"""Ranks as coroutines in one process, each with the real bookkeeping over one-number gradients.

A wait that no rank can end is found at once, and raises `Hang`.
"""

import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass

import greenlet
import numpy as np

from ringreduce.core.ops import Sum
from ringreduce.training.passes.book import Seen
from ringreduce.training.passes.gradients import Parameter


class Hang(Exception):
    pass


class Job:
    """Pairs calls by name, as the engine does, and goes ahead without ranks that have joined."""

    def __init__(self, size):
        self.size, self.notices = size, []
        self.joined = {}  # by rank, whether it wants to be recalled for the next meeting
        self._calls = defaultdict(dict)  # by name and number, then by rank
        self._ended = Counter()  # by name
        self._scheduler = greenlet.getcurrent()

    def run(self, program):
        waiting = {
            greenlet.greenlet(lambda r=r: program(Peers(self, r))): None for r in range(self.size)
        }
        while waiting:
            ready = [rank for rank, is_ready in waiting.items() if not is_ready or is_ready()]
            if not ready:
                raise Hang
            for rank in ready:
                waiting[rank] = rank.switch()
                if rank.dead:
                    del waiting[rank]

    def wait_until(self, is_ready):
        if not is_ready():
            self._scheduler.switch(is_ready)

    def post(self, rank, name, value):
        call = self._calls[name, self._ended[name]]
        assert rank not in call, f"{name} is in use"
        call[rank] = value
        self._match()
        return call

    def join(self, rank, recall):
        """Returns whether all have joined."""
        self.joined[rank] = recall
        self._match()
        self.wait_until(lambda: rank not in self.joined or len(self.joined) == self.size)
        return rank in self.joined

    def _match(self):
        for (name, number), call in list(self._calls.items()):
            if len(call.keys() | self.joined.keys()) < self.size:
                continue
            recalled = [r for r, recall in self.joined.items() if recall and r not in call]
            if name == "meeting" and recalled:
                for rank in recalled:
                    del self.joined[rank]
            else:
                del self._calls[name, number]
                self._ended[name] += 1
                call["ended"] = dict(sorted(call.items()))


@dataclass(frozen=True)
class Peers:
    job: Job
    rank: int

    @property
    def size(self):
        return self.job.size

    def name(self, ranks):
        return f"ranks {list(ranks)}"

    def tell(self, note, more, wait):
        return self.job.post(self.rank, "meeting", (self.rank, note, more))

    def has_heard(self, told):
        """The first rank always waits, so that it sends early what the others send late."""
        if self.rank == 0:
            self.hear(told)
        return "ended" in told

    def hear(self, told):
        return list(self.result(told).values())

    def result(self, call):
        self.job.wait_until(lambda: "ended" in call)
        return call["ended"]

    def gather(self, thing, purpose):
        return self.result(self.job.post(self.rank, purpose, thing))

    def averaging(self, how, share):
        return Averaging(self, 1 / (1 if how.op is Sum else self.size) if share is None else share)

    def notice(self, text):
        self.job.notices.append(text)


@dataclass
class Averaging:
    peers: Peers
    weight: float

    def start_in_place(self, grads, name, wait):
        sent = [grad.copy() for grad in grads]
        call = self.peers.job.post(self.peers.rank, name, [self.weight * each for each in sent])

        def finish():
            parts = zip(*self.peers.hear(call), strict=True)
            for grad, before, by_rank in zip(grads, sent, parts, strict=True):
                assert grad == before, "a gradient was changed while it was being sent"
                grad[...] = sum(by_rank)

        return finish


class Gradients:
    """The program reads and writes `values`, and reports each write to `touched`."""

    def __init__(self, count):
        self.owned, self.bits = (1 << count) - 1, [1 << place for place in range(count)]
        self.values, self.touched = {}, 0
        self._seen, self._new, self._kept, self._parked = 0, 0, {}, {}

    def add(self, bit, value):
        if bit not in self.values:
            self.values[bit], self._new = np.zeros(1), self._new | bit
        self.values[bit] += value
        self.touched |= bit

    def _existing(self, mask):
        return {bit: self.values[bit] for bit in self.bits if bit & mask and bit in self.values}

    def summary(self):
        return ""

    def describe(self, mask):
        """Each fills a bucket."""
        return {bit: Parameter(str(bit), 1 << 30, False) for bit in self.bits if bit & mask}

    def stream(self, mask=-1):
        return contextlib.nullcontext()

    def look(self, after_pass=False, for_zeros=False):
        present = sum(self.values)
        changed = self._seen & (self.touched | ~present)
        new, self._seen, self.touched, self._new = self._new & present, present, 0, 0
        return Seen(
            present, {}, changed, new, bool(for_zeros and changed and not any(self.values.values()))
        )

    def remember(self):
        self._seen, self._new = sum(self.values), 0

    end_meeting = remember

    def take_early(self, mask):
        return sum(self._existing(mask)) == mask

    def scale(self, mask, factor):
        for value in self._existing(mask).values():
            value *= factor

    def drop(self, mask):
        self.values = self._existing(~mask)

    def keep(self, mask):
        self._kept |= {bit: value.copy() for bit, value in self._existing(mask).items()}

    def add_kept(self, mask, factor):
        for bit, value in self._existing(mask).items():
            value += factor * self._kept[bit]

    def free_kept(self, still_kept):
        self._kept = {bit: value for bit, value in self._kept.items() if bit & still_kept}

    def park(self, mask):
        for bit in self._existing(mask & ~sum(self._parked)):
            self._parked[bit] = self.values.pop(bit)

    def unpark(self):
        for bit, value in self._parked.items():
            value += self.values[bit]
        self.values, self._parked = self.values | self._parked, {}

    def read(self, mask, kept=0):
        return [
            self._kept[bit] if bit & kept else self.values[bit] for bit in self.bits if bit & mask
        ]

    def dense(self, mask):
        return [self.values.setdefault(bit, np.zeros(1)) for bit in self.bits if bit & mask]
