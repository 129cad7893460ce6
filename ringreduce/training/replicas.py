"""Compares the ranks' copies of the model, which data-parallel training assumes to be equal."""

import zlib
from collections.abc import Hashable, Sequence

import numpy as np

from ringreduce.core.arrays import Array
from ringreduce.core.group import Group
from ringreduce.core.objects import gather_objects
from ringreduce.training.parameters import Parameters


def explain_drift(group: Group, params: Parameters, learning_rate: float | None) -> str | None:
    """Collective. Say how the replicas differ, or return None if they do not."""
    own = (repr(learning_rate), [_checksum(array) for array in params.arrays])
    rates, checksums = zip(*gather_objects(group, own, None, "replica check"), strict=True)

    findings = []
    if len(set(rates)) > 1:
        values = "; ".join(f"{rate} for {who}" for rate, who in _camps(group, rates).items())
        findings.append(
            f"The learning rate differs: {values}. Drive its schedule by the global step, or by a "
            "loss that allreduce has averaged."
        )
    by_parameter = zip(params.keys, zip(*checksums, strict=True), strict=True)
    drifted = [(key, sums) for key, sums in by_parameter if len(set(sums)) > 1]
    if drifted:
        key, sums = drifted[0]
        others = f" (as do {len(drifted) - 1} more)" if len(drifted) > 1 else ""
        findings.append(
            f"Parameter {key!r} differs{others}: {' versus '.join(_camps(group, sums).values())}. "
            "Call broadcast_parameters and broadcast_optimizer_state before training and after "
            "loading a checkpoint, and change parameters only in the same way on every rank."
        )
    return " ".join(findings) or None


def _checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _camps(group: Group, values: Sequence[Hashable]) -> dict[Hashable, str]:
    """For each of the first few distinct values, the ranks that hold it."""
    distinct = list(dict.fromkeys(values))[:4]
    return {
        value: group.roster.name(rank for rank, held in enumerate(values) if held == value)
        for value in distinct
    }
