"""Says where workers are to start and to leave. A *slot* is room for one worker on a host."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ringreduce.launch.request.hosts import Host


class Slot(NamedTuple):
    host: str
    place: int


class SlotPlanner:
    def __init__(self, most: int | None, cooldown: tuple[float, float] | None) -> None:
        self._most, self._cooldown = most or math.inf, cooldown
        self._listed: dict[Slot, None] = {}
        self._hosts: Sequence[Host] = []
        self._losses: Counter[Slot] = Counter()
        self._barred_until: dict[Slot, float] = {}

    def follow(self, hosts: Sequence[Host]) -> None:
        """A host that is listed again after a gap is likely to be another machine."""
        if hosts != self._hosts:
            self._hosts = hosts
            self._listed = {Slot(name, n): None for name, count in hosts for n in range(count)}
            for slot in self._losses.keys() - self._listed.keys():
                del self._losses[slot], self._barred_until[slot]

    def is_listed(self, slot: Slot) -> bool:
        return slot in self._listed

    def lose(self, slot: Slot, now: float) -> None:
        if self.is_listed(slot):
            low, high = self._cooldown or (math.inf, math.inf)
            self._barred_until[slot] = now + min(high, low * 2 ** min(self._losses[slot], 30))
            self._losses[slot] += 1

    def to_fill(
        self, staying: Collection[Slot], in_use: Collection[Slot], now: float
    ) -> list[Slot]:
        """`staying` has those with a worker. `in_use` also has those whose worker is ending."""
        free = [s for s in self._listed if s not in in_use and now >= self._barred_until.get(s, 0)]
        return free[: max(0, int(min(len(free), self._most - len(staying))))]
