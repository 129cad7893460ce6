"""Finds the ways in which a job can hang although no rank has failed."""

import math
from collections.abc import Callable

from ringreduce.launch.plan import LaunchPlan
from ringreduce.launch.rank.protocol import SECONDS_BETWEEN_SIGNS_OF_LIFE
from ringreduce.launch.request.hosts import some
from ringreduce.launch.supervise.ranks import Rank, Stage

# With this margin, ranks that wait for a silent one can first say what for.
_MARGIN_SECONDS = 2 * SECONDS_BETWEEN_SIGNS_OF_LIFE
_SECONDS_TO_FINISH_ARRIVING = 3
_DEADLINE = "RINGREDUCE_TIMEOUT sets this deadline."


class Lookout:
    def __init__(self, plan: LaunchPlan, ranks: list[Rank], warn: Callable[[str], None]) -> None:
        self._plan, self._ranks, self._warn = plan, ranks, warn
        self._warned_of: set[str] = set()
        self._clock = self._waited_in_vain = 0.0

    def problem(self, elapsed: float) -> str | None:
        """Call this often. It returns the reason to end the job, if there is one."""
        self._clock += elapsed
        running = [rank for rank in self._ranks if rank.host and not rank.has_ended]
        for rank in running:
            rank.silent_seconds += elapsed
            rank.frozen_seconds += elapsed
        return (
            self._never_started()
            or self._left_before_init(elapsed)
            or self._silent_host(running)
            or self._frozen_at_the_end(running)
        )

    def unstarted_hosts(self) -> str:
        names = (host.name for host in self._plan.cluster.hosts for _ in range(host.slots))
        late = (name for name, rank in zip(names, self._ranks, strict=True) if not rank.host)
        return some(list(dict.fromkeys(late)))

    def _never_started(self) -> str | None:
        limit = self._plan.start_timeout
        if not (0 < limit <= self._clock and (late := self.unstarted_hosts())):
            return None
        advice = "Check the firewall and the links' MTU, or raise --start-timeout."
        return f"no rank started on {late} within {limit:g} s. {advice}"

    def desertion(self) -> str | None:
        """Say if a rank has ended of its own accord while another waits for it in init()."""
        waiting = [rank for rank in self._ranks if rank.stage is Stage.ARRIVING]
        gone = [rank for rank in self._ranks if rank.has_ended_well and rank not in waiting]
        if not (gone and any(not rank.has_ended_well for rank in waiting)):
            return None
        return (
            f"{gone[0]} has exited without calling init(), in which {waiting[0]} waits for it. "
            "Every rank must call init()."
        )

    def _left_before_init(self, elapsed: float) -> str | None:
        text = self.desertion()
        self._waited_in_vain = self._waited_in_vain + elapsed if text else 0
        return text if self._waited_in_vain >= _SECONDS_TO_FINISH_ARRIVING else None

    def _silent_host(self, running: list[Rank]) -> str | None:
        """A host that loses power or its link says nothing, and a spawner waits for it for ever."""
        silence: dict[str | None, float] = {}
        for rank in [] if self._plan.cluster.is_local else running:
            silence[rank.host] = min(silence.get(rank.host, math.inf), rank.silent_seconds)
        for host, seconds in silence.items():
            text = f"nothing has come from host {host} for {seconds:.0f} s. Check that it is up."
            if self._is_overdue(f"host {host}", seconds, text):
                return f"{text} {_DEADLINE}"
        return None

    def _frozen_at_the_end(self, running: list[Rank]) -> str | None:
        """A rank may work on alone for as long as it likes, so only one that is stopped counts."""
        if not any(rank.is_done for rank in self._ranks):
            return None
        for rank in running:
            text = (
                f"{rank} has been stopped for {rank.frozen_seconds:.0f} s, and others have ended."
            )
            if self._is_overdue(str(rank), rank.frozen_seconds, text):
                return f"{text} {_DEADLINE}"
        return None

    def _is_overdue(self, who: str, seconds: float, warning: str) -> bool:
        settings, overdue = self._plan.settings, seconds - _MARGIN_SECONDS
        if 0 < settings.timeout <= overdue:
            return True
        if 0 < settings.stall_warning <= overdue and who not in self._warned_of:
            self._warned_of.add(who)
            self._warn(warning)
        return False
