"""Writes the reports that tools/measure.py has saved into the docs, as tables and plots.

python tools/figures.py FOLDER

Each method of `Figures` gives the text between `<!-- its name -->` and `<!-- end -->`.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from plots import PEERS, draw_all

from ringreduce.bench.report import Report, size_text

ROOT = Path(__file__).parent.parent
MPIS = ("openmpi", "mpich", "intel")


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"
    return "" if value is None else str(value)


def table(columns: dict[str, Sequence[Any]]) -> str:
    def line(cells: Iterable[Any]) -> str:
        return f"| {' | '.join(map(cell, cells))} |"

    rows = zip(*columns.values(), strict=True)
    return "\n".join([line(columns), "|---" + "|--:" * (len(columns) - 1) + "|", *map(line, rows)])


def with_mean(values: Sequence[float]) -> list[float]:
    return [*values, geometric_mean(values)]


class Figures:
    def __init__(self, reports: dict[str, Report]) -> None:
        self._reports = reports

    def _of(self, names: str, column: str) -> list[Any]:
        return [row[column] for name in names.split() for row in self._reports[name]["rows"]]

    def _sizes(self, name: str) -> list[str]:
        return list(map(size_text, self._of(name, "bytes")))

    def _beside_best_mpi(self, name: str) -> list[float]:
        return list(map(min, *(self._of(f"{name}-{mpi}", "speedup") for mpi in MPIS)))

    def headline(self) -> str:
        means = {
            peer: self._reports[f"allreduce-{name}"]["speedup_from_16_kib"]["geometric_mean"]
            for name, peer in PEERS.items()
        }
        gloo = int(min(self._of("allreduce-gloo", "speedup")))
        shares = self._of("train-torch", "added_share")
        return (
            f"On 2 ranks of one machine's CPU, an allreduce of 16 KiB to 256 MiB is "
            f"{means['Open MPI']:.1f} times as fast as "
            f"Open MPI's and {means['Intel MPI']:.1f} times as fast as Intel MPI's, in the "
            f"geometric mean. It is at least {gloo} times as fast as Gloo's.\n"
            f"In PyTorch, averaging gradients adds {min(shares):.0%} to "
            f"{max(shares):.0%} of the time that DDP on Gloo adds to a step, by model."
        )

    def allreduce(self) -> str:
        own = "allreduce-openmpi"
        peers = {peer: self._of(f"allreduce-{n}", "speedup") for n, peer in reversed(PEERS.items())}
        return table({"Size": self._sizes(own), "Our µs": self._of(own, "time_us"), **peers})

    def ranks(self) -> str:
        by_ranks = {f"{n} ranks": self._of(f"ranks-{n}", "speedup") for n in (8, 16, 32)}
        return table({"Size": self._sizes("ranks-8"), **by_ranks})

    def others(self) -> str:
        names = ("broadcast", "allgather", "reducescatter", "alltoall")
        columns = {f"`{name}`": with_mean(self._beside_best_mpi(name)) for name in names}
        return table({"Size": [*self._sizes("broadcast-openmpi"), "Geometric mean"], **columns})

    def extras(self) -> str:
        def span(name: str, column: str) -> str:
            values = self._of(name, column)
            return " to ".join(dict.fromkeys(map(cell, (min(values), max(values)))))

        found = {
            "Speed on an array from `empty`, over an ordinary one, from 16 KiB": span(
                "empty", "gain"
            ),
            "Time of `Adasum` over an average's, from 1 MiB": span("adasum", "cost"),
            "Speed of 1,000 to 10,000 asynchronous calls of 4 KiB, over Open MPI's": span(
                "async", "speedup"
            ),
            "Time of 200 grouped tensors of 4 KiB, over one of their total size": span(
                "grouped", "cost"
            ),
            "MiB that reducing 1 GiB in place adds to a rank": span("memory", "added_mib"),
            "Seconds to start and end 4 ranks without MPI": span("starts", "tcp"),
            "The same with Open MPI": span("starts", "mpi"),
        }
        return table({"Also": list(found), "Result": list(found.values())})

    def _training(self, labels: dict[str, str]) -> str:
        names = " ".join(labels)
        models = [f"{text}`{m}`" for name, text in labels.items() for m in self._of(name, "model")]
        columns = {
            "Samples/s": "samples_s",
            "Peer's samples/s": "peer_samples_s",
            "Efficiency": "efficiency",
            "Added ms": "added_ms",
        }
        found = {title: self._of(names, column) for title, column in columns.items()}
        # A step that adds no time has no share of the peer's.
        shares = [share if share > 0 else None for share in self._of(names, "added_share")]
        return table({"Model": models, **found, "Added, over the peer's": shares})

    def training(self) -> str:
        labels = {"train-torch": "PyTorch ", "train-keras": "Keras ", "train-sharded": "Sharded "}
        return self._training(labels)

    def wrappers(self) -> str:
        return self._training({"train-ddp": "DDP ", "train-fsdp2": "FSDP2 "})

    def backend(self) -> str:
        calls = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
        columns = {f"`{call}`": self._of(f"backend-{call}", "speedup") for call in calls}
        return table({"Size": self._sizes("backend-all_reduce"), **columns})

    def links(self) -> str:
        columns: dict[str, Sequence[Any]] = {"Size": self._sizes("links-shaped")}
        for name, where in (("links-shaped", "at 1 Gbit/s"), ("links-unshaped", "unlimited")):
            columns[f"Our µs, {where}"] = self._of(name, "time_us")
            columns[f"Gloo, {where}"] = self._of(name, "speedup")
            columns[f"Through MPI, {where}"] = self._of(name, "mpi_link")
        return table(columns)

    def network(self) -> str:
        (row,) = self._reports["network"]["rows"]
        return (
            f"With two ranks on each host and Open MPI, 64 MiB fill {row['link_gbit_s']:.0%} of a "
            f"1 Gbit/s link, where TCP allows at most 96%. MPI's own allreduce takes "
            f"{row['speedup']:.2f} times as long, and `Compression.fp16` is {row['fp16_gain']:.2f} "
            "times as fast."
        )

    def model(self) -> str:
        rows = self._reports["model"]["rows"]
        hosts = dict.fromkeys(row["hosts"] for row in rows)
        columns = {f"{n} hosts": [r["model_us"] for r in rows if r["hosts"] == n] for n in hosts}
        check = {"8 hosts, model": "model_us", "8 hosts, measured": "time_us"}
        columns |= {name: [*self._of("model-checked", c), None] for name, c in check.items()}
        return table({"Size": list(dict.fromkeys(self._sizes("model"))), **columns})

    def elastic(self) -> str:
        columns = {
            "Launcher": "launcher",
            "Step, s": "step_s",
            "From a kill to the next update, s": "recovery_s",
            "The worst": "worst_s",
            "Work kept": "work_kept",
        }
        ours = self._reports["elastic"]["rows"][0]
        return (
            f"{table({name: self._of('elastic', column) for name, column in columns.items()})}\n\n"
            f"A commit takes {ours['commit_copies']:.2f} times as long as a plain copy of the "
            f"state. Over 100 resets a worker grows by {ours['grown_mib']:.1f} MiB and "
            f"{ours['grown_files']} descriptors."
        )

    def straggler(self) -> str:
        columns = {
            "Mode": "mode",
            "Updates/s": "updates_s",
            "Seconds to 95% test accuracy": "goal_s",
            "Share of gradients dropped": "dropped_share",
        }
        return table({name: self._of("straggler", column) for name, column in columns.items()})

    def gpu(self) -> str:
        name = "gpu-host-time"
        return table({"Call": self._of(name, "call"), "µs": self._of(name, "time_us")})


def main(folder: Path) -> None:
    reports = {file.stem: json.loads(file.read_text()) for file in sorted(folder.glob("*.json"))}
    figures = Figures(reports)

    def filled(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{getattr(figures, match[1])()}\n\n<!-- end -->"

    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", filled, page.read_text()))
    draw_all(reports, ROOT / "docs")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
