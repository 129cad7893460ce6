"""Runs a seeded random program on every rank, and checks each result against NumPy.

    ringrun -np 3 python tests/core/stress.py --operations 1000000 --seed 1

Ranks agree on the operations. Each picks its own order, threads, pauses and way of waiting.
"""

import argparse
import ctypes
import itertools
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ringreduce as rr

KINDS = ["allreduce"] * 3 + ["allreduce_", "grouped_allreduce", "reducescatter"]
KINDS += ["broadcast", "broadcast_", "allgather", "alltoall"]
UFUNCS = {rr.Sum: np.add, rr.Min: np.minimum, rr.Max: np.maximum}
VALUES = np.random.default_rng(0).integers(-99, 100, 2_000_000)


class Operation:
    def __init__(self, shared, process_sets, name):
        self.name = name
        self.process_set = shared.choice(process_sets)
        self.kind = shared.choice(KINDS)
        self.op = shared.choice(list(UFUNCS))
        self.root = shared.choice(self.process_set.ranks)
        dtype = shared.choice([np.float32, np.float64, np.float16, np.int32, np.int64])
        width = shared.choice([1, 1, 3])
        most_rows = shared.choices([4, 300, 5000, 100_000], [40, 40, 19, 1])[0]
        members = self.process_set.size()
        # By source, the rows that it has for each target.
        self.splits = [
            [shared.randrange(most_rows) for _ in range(members)] for _ in range(members)
        ]
        if self.kind not in ("allgather", "alltoall"):
            self.splits = self.splits[:1] * members
        starts = [shared.randrange(100_000) for _ in range(members)]
        self.inputs = [
            VALUES[start : start + sum(rows) * width].reshape(-1, width).astype(dtype)
            for start, rows in zip(starts, self.splits, strict=True)
            if self.process_set.included()
        ]

    def call(self, asynchronous):
        place = self.process_set.rank()
        tensor = self.inputs[place].copy()
        arguments, options = [tensor], {"name": self.name, "process_set": self.process_set}
        if "reduce" in self.kind:
            options["op"] = self.op
        if self.kind == "grouped_allreduce":
            arguments = [np.array_split(tensor, 3)]
        elif "broadcast" in self.kind:
            arguments.append(self.root)
        elif self.kind == "alltoall":
            arguments.append(self.splits[place])
        stem = self.kind.rstrip("_")
        function = stem + "_async" * asynchronous + self.kind[len(stem) :]
        return getattr(rr, function)(*arguments, **options)

    def check(self, result):
        place = self.process_set.rank()
        if "broadcast" in self.kind:
            expected = self.inputs[self.process_set.ranks.index(self.root)]
        elif self.kind == "allgather":
            expected = np.concatenate(self.inputs)
        elif self.kind == "alltoall":
            blocks = map(np.split, self.inputs, np.cumsum(self.splits, axis=1))
            expected, result = np.concatenate([each[place] for each in blocks]), result[0]
        else:
            expected = UFUNCS[self.op].reduce(self.inputs)
        if self.kind == "reducescatter":
            expected = np.array_split(expected, len(self.inputs))[place]
        elif self.kind == "grouped_allreduce":
            result = np.concatenate(result)
        assert np.array_equal(result, expected), f"rank {rr.rank()}: wrong {self.kind} {self.name}"


def start_all(operations, own):
    handles = []
    for operation in operations:
        if own.random() < 0.02:
            time.sleep(own.random() * 0.003)
        handles.append((operation, operation.call(asynchronous=True)))
    return handles


def finish_all(handles, own):
    for operation, handle in own.sample(handles, len(handles)):
        while own.random() < 0.2 and not rr.poll(handle):
            pass
        operation.check(rr.synchronize(handle))


def run_phase(operations, own, pool):
    """Named operations go to threads in any order. Unnamed ones must keep theirs."""
    mine = [operation for operation in operations if operation.process_set.included()]
    named = [operation for operation in mine if operation.name]
    own.shuffle(named)
    threads = own.randint(1, 3)

    def work(share, rng):
        finish_all(start_all(share, rng), rng)

    futures = [
        pool.submit(work, named[index::threads], random.Random(own.random()))
        for index in range(threads)
    ]
    handles = []
    for operation in (operation for operation in mine if not operation.name):
        if own.random() < 0.5:
            operation.check(operation.call(asynchronous=False))
        else:
            handles += start_all([operation], own)
    finish_all(handles, own)
    for future in futures:
        future.result()


def join_unevenly(shared):
    batches = [shared.randrange(4) for _ in range(rr.size())]
    for batch in range(batches[rr.rank()]):
        assert rr.allreduce(1, op=rr.Sum) == sum(count > batch for count in batches)
    assert batches[rr.join()] == max(batches)


def resident_mib():
    ctypes.CDLL(None).malloc_trim(0)  # or free memory that glibc keeps would look like a leak
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize() / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rr.init()
    shared, own = random.Random(arguments.seed), random.Random(f"{arguments.seed} {rr.rank()}")
    ranks = range(rr.size())
    subsets = [each for count in ranks[1:] for each in itertools.combinations(ranks, count)]
    added, done, memory = [], 0, []

    with ThreadPoolExecutor(3) as pool:
        while done < arguments.operations:
            if not done or shared.random() < 0.02:
                list(map(rr.remove_process_set, added))
                added = list(map(rr.add_process_set, shared.sample(subsets, min(3, len(subsets)))))
            sets = [rr.global_process_set] * 3 + added
            names = [shared.choice([None, f"op {done + n}"]) for n in range(shared.randint(1, 80))]
            run_phase([Operation(shared, sets, name) for name in names], own, pool)
            if shared.random() < 0.1:
                join_unevenly(shared)
            done += len(names)
            if done * 10 >= arguments.operations * (len(memory) + 1):
                time.sleep(1.3 * (arguments.operations > 10_000))  # for kept buffers to go
                memory.append(round(rr.allreduce(resident_mib(), op=rr.Max)))
    if rr.rank() == 0:
        print(f"{done} operations, all results right; resident MiB along the way: {memory}")


if __name__ == "__main__":
    main()
