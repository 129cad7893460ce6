"""A worker that is added to a running elastic job starts up alone, while the others train."""

from typing import Any, cast

from ringreduce._native import Engine
from ringreduce.core.bootstrap.rendezvous import OneRank
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.roster import Roster


def rendezvous_for(expected: Roster) -> OneRank:
    alone = OneRank()
    alone.slot = expected.slot
    return alone


def stand_in_for(expected: Roster, world: Group) -> None:
    """Let the program see the rank that it is likely to get, so that it does not act as rank 0."""
    world.expected, world.engine = expected, cast(Engine, _Noticing(world.engine))


class _Noticing:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._has_warned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, kind: Kind, *details: Any) -> Any:
        if kind not in (Kind.SHUTDOWN, Kind.BARRIER) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "this worker has not joined the others yet, so its collectives have only its own "
                "data until elastic.run. Keep what it needs from them in the elastic state."
            )
        return self._engine.submit(kind, *details)
