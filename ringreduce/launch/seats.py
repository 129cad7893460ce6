"""Gives ranks their variables when a cluster engine, such as Ray or Spark, has placed them."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ringreduce.launch.rank.environment import as_torch_has_it, place_of
from ringreduce.launch.rank.protocol import SECRET_VARIABLE


class Seat(NamedTuple):
    node: str  # This is the engine's name for the host.
    address: str
    gpus: list[str]


def place_among(seats: Sequence[Seat], rank: int) -> list[int]:
    """Return the rank, the size, the local rank and the local size."""
    nodes = [seat.node for seat in seats]
    return [rank, len(seats), nodes[:rank].count(nodes[rank]), nodes.count(nodes[rank])]


def variables_among(seats: Sequence[Seat], rank: int, torch_port: int) -> dict[str, str]:
    place, own = place_among(seats, rank), seats[rank]
    node = list(dict.fromkeys(seat.node for seat in seats)).index(own.node)
    found: dict[str, object] = {"GROUP_RANK": node, **place_of(place)}
    found |= {"MASTER_ADDR": seats[0].address, "MASTER_PORT": torch_port}
    if len(seats) > 1:
        found |= as_torch_has_it(*place) | {"NODE_RANK": node}
    if own.gpus:  # Programs pick their GPU by the local rank, so each must see its neighbours' too.
        gpus = dict.fromkeys(gpu for seat in seats if seat.node == own.node for gpu in seat.gpus)
        found["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return {name: str(value) for name, value in found.items()}


def with_our_settings(
    given: Mapping[str, object] | None, nics: Iterable[str] | None
) -> dict[str, str]:
    """Return the user's variables for the workers, and the settings that the driver has."""
    ours = {name: text for name, text in os.environ.items() if name.startswith("RINGREDUCE_")}
    ours.pop(SECRET_VARIABLE, None)
    if nics:
        names = [nics] if isinstance(nics, str) else sorted(nics)
        if len(names) > 1:
            raise ValueError(f"nics is {names}, but a job uses one network. Name only that one.")
        ours["RINGREDUCE_INTERFACE"] = names[0]
    return ours | {name: str(value) for name, value in (given or {}).items()}
