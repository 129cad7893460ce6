"""Workers are killed, frozen, added and removed at random, and the result is still exact.

CHAOS_SEEDS=0:200 runs those seeds.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import namespaces
from jobs import BIN, environment, eventually, run, thorough

TRAINEE = Path(__file__).with_name("trainee.py")
if "CHAOS_SEEDS" in os.environ:
    SEEDS = list(range(*map(int, os.environ["CHAOS_SEEDS"].split(":"))))
else:
    SEEDS = [2, 4, *map(thorough, [0, 1, 3, 5, 6, 7, 8, 9, 15, 35])]


@contextlib.contextmanager
def changing(listing, seed, names):
    """The first host always keeps the two slots in which one worker is sure to live."""
    luck, is_over = random.Random(seed), threading.Event()

    def write(slots):
        lines = [f"{name}:{count}\n" for name, count in zip(names, slots, strict=True) if count]
        listing.with_suffix(".new").write_text("".join(lines))
        listing.with_suffix(".new").replace(listing)

    def change():
        while not listing.with_name("training").exists() and not is_over.wait(0.1):
            pass
        for _ in range(3):
            if not is_over.wait(luck.uniform(0.5, 4)):
                more = [luck.randint(0, 3 if len(names) == 1 else 1) for _ in names]
                write([2 + more[0], *more[1:]])

    write([4] if len(names) == 1 else [2, 1, 1])
    (thread := threading.Thread(target=change)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def left_running(mark):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process.cmdline()] * (process.environ().get("CHAOS_MARK") == mark)
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_the_weights_are_those_of_one_process_on_the_committed_batches(seed, tmp_path):
    framework, spans_hosts = "torch" if seed % 4 == 3 else "numpy", seed % 5 == 0
    program = [sys.executable, TRAINEE, framework, seed]
    flags = ["--host-discovery-script", f"cat {tmp_path}/hosts", "--min-np", 1, "--no-tags"]
    flags += ["--blacklist-cooldown-range", 0.2, 1, "--gloo-timeout-seconds", 1]
    with contextlib.ExitStack() as stack:
        # With a /dev/shm of its own, the job's leftovers are told from those of other tests.
        if reason := namespaces.obstacle():
            if spans_hosts:
                pytest.skip(reason)
            hosts, before = None, []
        else:
            hosts = stack.enter_context(namespaces.Hosts())
            before, flags = hosts.on("a"), [*flags, *hosts.ssh_flags]
        stack.enter_context(
            changing(tmp_path / "hosts", seed, "abc" if spans_hosts else ["localhost"])
        )
        env = environment(CHAOS_MARK=str(tmp_path), RINGREDUCE_REPLICA_CHECK="raise")
        result = run([*before, BIN / "ringrun", *flags, *program], env, timeout=240)
        if "was lost outside elastic.run" not in result.stderr:  # Rank 0 may die at the very end.
            result.succeeded()
        print(result.stderr)
        assert eventually(lambda: not left_running(str(tmp_path)))
        for name in "abc" if hosts else ():
            assert hosts.shell(name, "ls /dev/shm") == ""

    lines = [line for line in result.stdout.splitlines() if line.endswith(" END")]
    assert len(set(lines)) == 1
    found = json.loads(lines[0].removesuffix(" END"))
    assert found["step"] == len(found["history"])
    for epoch in range(found["epochs"]):
        samples = [each for own, *batch in found["history"] if own == epoch for each in batch]
        assert sorted(samples) == list(range(found["samples"]))
    replayed = subprocess.check_output(
        list(map(str, program)), input=json.dumps(found["history"]), text=True, env=environment()
    )
    np.testing.assert_allclose(found["weights"], json.loads(replayed), rtol=1e-7, atol=1e-9)
