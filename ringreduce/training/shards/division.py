"""Says which rank updates which elements of which parameter."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ringreduce.core.groups.calls import rows_of

# A smaller parameter goes to one rank whole, since each piece costs its rank some Python.
_SMALLEST_SPLIT = 1 << 16


class Extent(NamedTuple):
    size: int  # in elements
    may_split: bool

    @property
    def is_split(self) -> bool:
        return self.may_split and self.size >= _SMALLEST_SPLIT


def divide(groups: Iterable[Sequence[Extent]], owners: Sequence[int]) -> list[dict[int, slice]]:
    """Return, for each parameter, its owners' elements. A later group changes nothing before it."""
    loads, pieces = dict.fromkeys(owners, 0), list[dict[int, slice]]()
    for group in groups:
        found: dict[int, dict[int, slice]] = {}
        for place, extent in sorted(enumerate(group), key=lambda pair: -pair[1].size):
            takers = owners if extent.is_split else [min(loads, key=loads.__getitem__)]
            first, found[place] = 0, {}
            for index, rank in enumerate(takers):
                count = rows_of(index, len(takers), extent.size)
                found[place][rank] = slice(first, first := first + count)
                loads[rank] += count
        pieces += (found[place] for place in range(len(group)))
    return pieces
