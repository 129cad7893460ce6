"""Starts the jobs, kills their workers, and works out the figures from the noted updates."""

import contextlib
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ringreduce.bench.measurements import Row
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.own_module import as_main

_WORKER = [sys.executable, *as_main("ringreduce.bench.elastic.worker")]
_RINGRUN = [sys.executable, "-c", "from ringreduce.launch.ringrun import main; main()"]
_SECONDS_TO_GET_GOING = 300


class _Noted(NamedTuple):
    time: float
    pid: int
    step: int
    size: int
    attempt: object


def measure(ranks: int, model: str, kills: int, period: float) -> list[Row]:
    elastic = [*_RINGRUN, "-H", f"localhost:{ranks}", "--min-np", "1"]
    elastic += ["--blacklist-cooldown-range", "1", "1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *where, "--no-python"]
    torchrun += ["--nproc-per-node", str(ranks), "--max-restarts", "1000"]
    rows: list[Row] = []
    for name, launcher in (("ringrun", elastic), ("torchrun", torchrun)):
        with _running([*launcher, *_WORKER, name, model]) as (folder, job):
            rows.append({"launcher": name, **_under_fire(folder, job, kills, period)})
    with _running([*elastic, *_WORKER, "costs", model]) as (folder, job):
        if job.wait():
            raise _failure(folder)
        costs = json.loads((folder / "costs").read_text())
    names = "commit_copies", "grown_mib", "grown_files"
    rows[0] |= dict(zip(names, costs, strict=True))
    rows[1] |= dict.fromkeys(names)
    return rows


@contextlib.contextmanager
def _running(command: list[str]) -> Iterator[tuple[Path, "subprocess.Popen[bytes]"]]:
    # The peer's checkpoints stay in memory, as our commits do.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name, open(f"{name}/log", "w") as log:
        (Path(name) / "updates").touch()
        env = {"OMP_NUM_THREADS": "1", **os.environ}
        with subprocess.Popen([*command, name], env=env, stdout=log, stderr=log) as job:
            try:
                yield Path(name), job
            finally:
                job.terminate()


def _under_fire(folder: Path, job: "subprocess.Popen[bytes]", kills: int, period: float) -> Row:
    def noted() -> list[_Noted]:
        return [_Noted(*json.loads(e)) for e in (folder / "updates").read_text().split("\n")[:-1]]

    def first_after(moment: float, other_than: object = None) -> _Noted:
        while job.poll() is None and time.monotonic() < moment + _SECONDS_TO_GET_GOING:
            if found := [e for e in noted() if e.time > moment and e.attempt != other_than]:
                return found[0]
            time.sleep(0.1)
        raise _failure(folder)

    def rate(since: _Noted, until: _Noted) -> float:
        """Count each rank's batch in each update, but only once for an update that was repeated."""
        sizes = {each.step: each.size for each in noted() if since.step < each.step <= until.step}
        return sum(sizes.values()) / (until.time - since.time)

    begun = first_after(first_after(time.monotonic()).time + period / 3)
    first_kill = first_after(begun.time + period)
    calm_rate, delays = rate(begun, first_kill), []
    for kill in range(kills):
        latest = first_after(first_kill.time + kill * period)
        pids = sorted({each.pid for each in noted() if each.attempt == latest.attempt})
        killed_at = time.monotonic()
        os.kill(pids[kill % len(pids)], signal.SIGKILL)
        delays.append(first_after(killed_at, other_than=latest.attempt).time - killed_at)
    end = first_after(first_kill.time + kills * period)
    return {
        "step_s": (first_kill.time - begun.time) / (first_kill.step - begun.step),
        "recovery_s": statistics.median(delays),
        "worst_s": max(delays),
        "work_kept": rate(first_kill, end) / calm_rate,
    }


def _failure(folder: Path) -> LaunchError:
    return LaunchError(f"the benchmark's job failed:\n{(folder / 'log').read_text()[-2000:]}")
