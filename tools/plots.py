"""Draws the plots in the docs."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from ringreduce.bench.report import Report, size_text

PEERS = {"gloo": "Gloo", "mpich": "MPICH", "openmpi": "Open MPI", "intel": "Intel MPI"}


def allreduce(reports: dict[str, Report]) -> Any:
    figure, axes = plt.subplots(figsize=(7.2, 3.4), layout="constrained")
    for (name, peer), marker in zip(PEERS.items(), "^sod", strict=True):
        rows = reports[f"allreduce-{name}"]["rows"]
        sizes = [row["bytes"] for row in rows]
        axes.loglog(
            sizes, [row["speedup"] for row in rows], marker=marker, markersize=4, label=peer
        )
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(sizes[1::2], map(size_text, sizes[1::2]))
    ratios = (0.5, 1, 2, 3, 5, 10, 20)
    axes.set_yticks(ratios, [f"{ratio}x" for ratio in ratios])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.set(title="Allreduce on 2 ranks: above the line, ringreduce is faster")
    # Gloo leaves this scale at small sizes. With room for it, the MPIs could not be told apart.
    axes.set(ylabel="Its time over ours", ylim=(ratios[0], ratios[-1]))
    axes.legend(loc="upper left", ncols=2)
    return figure


def training(reports: dict[str, Report]) -> Any:
    rows: dict[str, Any] = {
        f"{report['framework']}\n{row['model']}": row
        for name, report in reversed(reports.items())
        if name in ("train-torch", "train-keras")
        for row in report["rows"]
    }
    figure, axes = plt.subplots(figsize=(7.2, 3), layout="constrained")
    for label, column, shift in (
        ("ringreduce", "efficiency", -0.2),
        ("DDP, or MultiWorkerMirroredStrategy", "peer_efficiency", 0.2),
    ):
        places = [place + shift for place in range(len(rows))]
        bars = axes.bar(places, [row[column] for row in rows.values()], 0.4, label=label)
        axes.bar_label(bars, fmt="%.2f")
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set(ylim=(0, 1.1), ylabel="Efficiency", title="Training on 2 ranks: 1 is no cost at all")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def draw_all(reports: dict[str, Report], folder: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    for draw in (allreduce, training):
        draw(reports).savefig(folder / f"{draw.__name__}.svg", metadata={"Date": None})
