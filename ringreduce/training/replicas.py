"""Compares the ranks' copies of the model, which data-parallel training assumes to be equal."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ringreduce.core.arrays import Array
from ringreduce.core.devices import gpu_checksums, is_on_gpu
from ringreduce.core.roster import Roster
from ringreduce.training.findings import Finding

# Prime, so that rows that have changed places seldom fall into the same lanes.
_LANES = 1021


class Fingerprint(NamedTuple):
    """Of one replica."""

    learning_rate: str
    checksums: list[int]

    @classmethod
    def of(cls, arrays: list[Array], learning_rate: object) -> "Fingerprint":
        return cls(repr(learning_rate), checksums(arrays))


def explain_drift(
    roster: Roster, keys: Sequence[object], by_rank: Mapping[int, Fingerprint]
) -> Finding | None:
    """Say how the replicas differ, or return None if they do not."""
    rates, sums_by_rank = zip(*by_rank.values(), strict=True)

    def camps(values: Sequence[Hashable]) -> dict[Hashable, str]:
        """For each of the first few distinct values, the ranks that hold it."""
        held = dict(zip(by_rank, values, strict=True))
        return {
            value: roster.name(rank for rank in held if held[rank] == value)
            for value in list(dict.fromkeys(values))[:4]
        }

    findings = []
    if len(set(rates)) > 1:
        values = "; ".join(f"{rate} for {who}" for rate, who in camps(rates).items())
        findings.append(
            f"The learning rate differs: {values}. Drive its schedule by the global step, or by a "
            "loss that allreduce has averaged."
        )
    by_parameter = zip(keys, zip(*sums_by_rank, strict=True), strict=True)
    drifted = [(key, sums) for key, sums in by_parameter if len(set(sums)) > 1]
    if drifted:
        key, sums = drifted[0]
        others = f" (as do {len(drifted) - 1} more)" if len(drifted) > 1 else ""
        findings.append(
            f"Parameter {key!r} differs{others}: {' versus '.join(camps(sums).values())}. "
            "Call broadcast_parameters and broadcast_optimizer_state before training and after "
            "loading a checkpoint, and change parameters only in the same way on every rank."
        )
    return Finding(" ".join(findings), min(by_rank)) if findings else None


def checksums(arrays: list[Array]) -> list[int]:
    on_gpu = [array for array in arrays if is_on_gpu(array)]
    from_gpu = iter(gpu_checksums(on_gpu) if on_gpu else [])
    return [next(from_gpu) if is_on_gpu(array) else _checksum(array) for array in arrays]


def _checksum(array: Array) -> int:
    """A CRC alone would take longer than an allreduce, so most words are added up first."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    bulk = len(data) - len(data) % (8 * _LANES)
    lanes = data[:bulk].view(np.uint64).reshape(-1, _LANES).sum(0).data if bulk else b""
    return zlib.crc32(data[bulk:].data, zlib.crc32(lanes))
