"""Processes that a rank starts, such as data loaders, are not ranks.

They inherit the launcher's variables and, after a fork, the rank's shared memory. Using either
would corrupt the job. So they can ask about their parent's rank, and every collective raises.
"""

import json
import os
import sys
from typing import Any, NoReturn, cast

from ringreduce.core.bootstrap.start import has_met_over_tcp
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.group import Failure, Group
from ringreduce.core.process.environment import PARENT_VARIABLE, has_inherited_its_rank
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings


class _NoEngine:
    def __init__(self, roster: Roster) -> None:
        self._parent = roster.name_self()

    def __getattr__(self, name: str) -> NoReturn:
        raise RingReduceError(
            f"process {os.getpid()} is a child of {self._parent}, not a rank, so it cannot take "
            "part in collectives. Make the call in the parent; in a script that children import, "
            'put it under `if __name__ == "__main__":`.'
        )


def disconnect(group: Group) -> None:
    """Make every collective on the group raise. A forked child calls this."""
    group.engine = group.gpu = cast(Any, _NoEngine(group.roster))


def tell_future_children(roster: Roster) -> None:
    # Only one hostname is sent. A variable is limited to 128 KiB, which is some 20,000 ranks.
    parent = [os.getpid(), roster.rank, roster.hostnames[roster.rank], roster.leaders, roster.slot]
    os.environ[PARENT_VARIABLE] = json.dumps(parent, separators=(",", ":"))


def inherited_group(settings: Settings) -> Group | None:
    """In a process that a rank has started, a group with that rank's roster and no engine."""
    if PARENT_VARIABLE not in os.environ:
        multiprocessing = sys.modules.get("multiprocessing")
        if (
            multiprocessing
            and multiprocessing.current_process().name != "MainProcess"
            and has_inherited_its_rank()
            and not has_met_over_tcp()
        ):
            raise RingReduceError(
                f"process {os.getpid()} is a child that a rank started before it called init(), "
                "so it would take that rank's place. Call init() in the rank first."
            )
        return None
    pid, rank, hostname, leaders, slot = json.loads(os.environ[PARENT_VARIABLE])
    if pid == os.getpid():
        return None
    roster = Roster(rank, range(len(leaders)), [hostname] * len(leaders), leaders, {}, slot)
    engine: Any = _NoEngine(roster)
    return Group(engine, engine, roster, settings, "none", engine, Failure())
