"""Compares jobs with and without MPI. The two kinds take turns, since one job can be only one.

python tools/links.py start                       the time to start and end 4 ranks here
python tools/links.py hosts RINGRUN'S FLAGS ...   allreduce across hosts, beside Gloo
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

RINGRUN = [str(Path(sys.executable).with_name("ringrun")), "--no-tags"]
KINDS = {"TCP": ["--no-mpi"], "MPI": ["-x", "OMPI_MCA_mpi_yield_when_idle=1"]}
STARTS, JOBS = 21, 3


def compare_starts() -> None:
    program = ["-np", "4", "python", "-c", "import ringreduce as rr; rr.init(); rr.barrier()"]

    def seconds(flags: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run([*RINGRUN, *flags, *program], check=True)
        return time.perf_counter() - start

    pairs = [[seconds(flags) for flags in KINDS.values()] for _ in range(STARTS)]
    for kind, times in zip(KINDS, zip(*pairs, strict=True), strict=True):
        print(f"{kind}: {statistics.median(times):.2f} s")
    print(f"MPI over TCP: {statistics.median(mpi / tcp for tcp, mpi in pairs):.2f}")


def compare_links(where: list[str]) -> None:
    bench = ["ringreduce", "bench", "allreduce", "--gloo", "--max-bytes", "16M", "--json"]

    def rows(flags: list[str]) -> list[dict[str, float]]:
        output = subprocess.check_output([*RINGRUN, *where, *flags, *bench], text=True)
        report: list[dict[str, float]] = json.loads(output[output.index("{") :])["rows"]
        return report

    tcp, mpi = zip(*([rows(flags) for flags in KINDS.values()] for _ in range(JOBS)), strict=True)
    print("     bytes   TCP (us)     Gbit/s  Gloo over TCP  MPI over TCP")
    for ours, theirs in zip(zip(*tcp, strict=True), zip(*mpi, strict=True), strict=True):
        size, median = ours[0]["bytes"], statistics.median
        time_us, gloo = median(r["time_us"] for r in ours), median(r["speedup"] for r in ours)
        ratio = median(b["time_us"] / a["time_us"] for a, b in zip(ours, theirs, strict=True))
        print(f"{size:10} {time_us:10.1f} {size * 8e-3 / time_us:10.3f} {gloo:14.3f} {ratio:13.3f}")


if __name__ == "__main__":
    compare_starts() if sys.argv[1] == "start" else compare_links(sys.argv[2:])
