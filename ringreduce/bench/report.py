"""Merges the reports of several jobs, and prints one as a table."""

import statistics
from typing import Any, TypeAlias

Report: TypeAlias = dict[str, Any]

_SUMMARY_FROM_BYTES = 16 << 10
_PEERS = ("MPI", "NCCL", "Gloo")
_UNITS = {"GiB": 1 << 30, "MiB": 1 << 20, "KiB": 1 << 10, "B": 1}
_HEADINGS = {  # A column that is not listed is headed by its own name.
    "link_gbit_s": "Gbit/s",
    "fp16_us": "fp16 (us)",
    "fp16_gain": "fp16 gain",
    "bytes": "size",
    "time_us": "time (us)",
    "algbw_gb_s": "algbw GB/s",
    "busbw_gb_s": "busbw GB/s",
    "mpi_us": "MPI (us)",
    "nccl_us": "NCCL (us)",
    "torch_us": "torch (us)",
    "torch_speedup": "speedup",
    "host_us": "host (us)",
    "gloo_us": "Gloo (us)",
    "pass_us": "pass (us)",
    "grouped_us": "group (us)",
    "single_us": "one (us)",
    "ordinary_us": "NumPy (us)",
    "shared_us": "empty (us)",
    "added_mib": "added MiB",
    "samples_s": "samples/s",
    "peer_samples_s": "peer's",
    "peer_efficiency": "peer's",
    "added_ms": "added (ms)",
    "peer_added_ms": "peer's",
    "added_share": "of peer's",
    "added_copies": "+gradients",
    "updates_s": "updates/s",
    "rate_gain": "gain",
    "goal_s": "95% (s)",
    "goal_updates": "updates",
    "time_share": "time share",
    "dropped_share": "dropped",
    "model_us": "model (us)",
    "ring_us": "ring (us)",
    "step_s": "step (s)",
    "recovery_s": "back (s)",
    "worst_s": "worst (s)",
    "work_kept": "work kept",
    "commit_copies": "commit",
    "grown_mib": "+MiB",
    "grown_files": "+files",
}


def merge(reports: list[Report]) -> Report:
    """Take the median of each figure over the jobs, but add up the wrong elements."""

    def merged(column: str, values: list[Any]) -> Any:
        if column == "wrong":
            return sum(values)
        return values[0] if len(set(values)) == 1 else statistics.median(values)

    rows = [
        {column: merged(column, [row[column] for row in same_size]) for column in same_size[0]}
        for same_size in zip(*(report["rows"] for report in reports), strict=True)
    ]
    return {**reports[0], "jobs": len(reports), "rows": rows}


def summarized(report: Report) -> Report:
    speedups = [
        row["speedup"]
        for row in report["rows"]
        if row.get("speedup") and row["bytes"] >= _SUMMARY_FROM_BYTES
    ]
    if not speedups:
        return report
    summary = {"geometric_mean": statistics.geometric_mean(speedups), "lowest": min(speedups)}
    return {**report, "speedup_from_16_kib": summary}


def as_table(report: Report) -> str:
    setup = (f"{key}: {value}" for key, value in report.items() if isinstance(value, str | int))
    headings = "".join(f"{_HEADINGS.get(column, column):>11}" for column in report["rows"][0])
    lines = [f"# {', '.join(setup)}", headings]
    for row in report["rows"]:
        lines.append("".join(f"{_cell(column, value):>11}" for column, value in row.items()))
    if summary := report.get("speedup_from_16_kib"):
        peer = next(name for name in _PEERS if f"{name.lower()}_us" in report["rows"][0])
        lines.append(
            f"# speedup over {peer} from 16 KiB: geometric mean {summary['geometric_mean']:.2f}, "
            f"lowest {summary['lowest']:.2f}"
        )
    return "\n".join(lines)


def size_text(size: int) -> str:
    return next(f"{size // n} {unit}" for unit, n in _UNITS.items() if size % n == 0)


def _cell(column: str, value: Any) -> str:
    if value is None:
        return "-"
    if column == "bytes":
        return size_text(value)
    if column == "link_gbit_s":
        return f"{value:.3f}"
    if isinstance(value, int | str):
        return str(value)
    return f"{value:.0f}" if value >= 1000 else f"{value:.2f}"
