"""Checks the two options that let an update go ahead without every rank."""

from typing import NamedTuple

from ringreduce.core.checks import whole_number
from ringreduce.core.groups.process_sets import ProcessSet, group_of
from ringreduce.core.notices import logger


class Rule(NamedTuple):
    replicas_to_aggregate: int
    max_staleness: int

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


def checked_rule(replicas: object, staleness: object, process_set: ProcessSet) -> Rule | None:
    """Return None if every update waits for all ranks, or if this rank is outside the set."""
    staleness = whole_number(staleness, "max_staleness")
    if replicas is None:
        if staleness and process_set.rank() == 0 and process_set.size() != 1:
            logger.warning(
                "max_staleness has no effect while every update waits for all ranks. For "
                "asynchronous training, pass replicas_to_aggregate=1 too."
            )
        return None
    replicas = whole_number(replicas, "replicas_to_aggregate", minimum=1)
    if process_set.included() is False:
        return None
    size = group_of(process_set).roster.size
    if replicas > size:
        raise ValueError(
            f"replicas_to_aggregate is {replicas}, but can be at most the number of ranks, {size}. "
            "To take several batches from each, pass backward_passes_per_step."
        )
    return Rule(replicas, staleness) if replicas < size else None


def refuse_rule(replicas: object, staleness: object, front_end: str) -> None:
    if replicas is not None or staleness != 0:
        raise NotImplementedError(
            f"replicas_to_aggregate and max_staleness work for NumPy, CuPy and PyTorch, but not in "
            f"{front_end}, where a call applies at most one update. Leave them out."
        )
