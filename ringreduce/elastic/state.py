"""What every elastic state does: commits on which all ranks agree, and news of other workers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ringreduce.core.bootstrap.start import enrol
from ringreduce.core.collectives.objects import broadcast_object
from ringreduce.core.collectives.submit import IN_PLACE, submit
from ringreduce.core.errors import HostsUpdatedInterrupt
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.world import rank, world
from ringreduce.core.notices import logger
from ringreduce.core.ops import Max
from ringreduce.core.process.invitation import is_elastic
from ringreduce.core.terms import Terms
from ringreduce.job.lifecycle import current_job

_MOST_COMMITS_PUT_OFF = 100


class State:
    """What training goes on from. A subclass implements `save`, `restore` and `sync`."""

    _commits = 0
    _commits_put_off = 0
    _is_syncing_only = False  # Otherwise a state's own `sync` also saves.
    _is_running = False  # `run` is at work, and catches HostsUpdatedInterrupt.

    def __init__(
        self,
        bcast_object: Callable[..., Any] | None = None,
        get_rank: Callable[[], int] | None = None,
    ) -> None:
        # Subclasses that were written for Horovod use these two.
        self._bcast_object, self._rank = bcast_object or broadcast_object, get_rank or rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these called on every rank of each new job, before the state is made equal."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Make this the state to go back to, and let workers join or leave. Every rank calls this.

        Between a backward pass and the update that applies it, this does nothing.
        """
        wants_change, is_accumulating = self._vote()
        self._commits_put_off = self._commits_put_off + 1 if is_accumulating else 0
        if self._commits_put_off == _MOST_COMMITS_PUT_OFF and rank() == 0:
            logger.warning(
                "the last %d commits did nothing, since each came before the update for a backward "
                "pass. Call commit() right after optimizer.step().",
                _MOST_COMMITS_PUT_OFF,
            )
        if not is_accumulating:
            self.save()
            self._commits += 1
            if wants_change:
                raise HostsUpdatedInterrupt()

    def check_host_updates(self) -> None:
        """Let workers join or leave here, without the cost of a commit. Every rank calls this."""
        if self._vote() == (True, False):
            raise HostsUpdatedInterrupt()

    def save(self) -> None:
        """Copy the state, in this process's memory."""
        raise NotImplementedError(f"{type(self).__name__} must implement save()")

    def restore(self) -> None:
        """Go back to what was saved last."""
        raise NotImplementedError(f"{type(self).__name__} must implement restore()")

    def sync(self) -> None:
        """Give every rank the state that rank 0 has."""
        raise NotImplementedError(f"{type(self).__name__} must implement sync()")

    def reset(self) -> None:
        """This is called in each new job, before the reset callbacks."""

    def _vote(self) -> tuple[bool, bool]:
        """Return whether any rank has heard of a change, and whether any is within an update."""
        self._wait_for_work()
        is_accumulating = self._is_accumulating()
        if not is_elastic():
            return False, is_accumulating
        has_heard = self._is_running and enrol(world().settings).wants_change
        wants_change, is_accumulating = agree([has_heard, is_accumulating])
        return wants_change, is_accumulating

    def _is_accumulating(self) -> bool:
        return False

    def _global_step(self) -> int | None:
        """Return that of the last save, if the state has a wrapped optimizer."""
        return None

    def _sync_only(self) -> None:
        self._wait_for_work()
        self._is_syncing_only = True
        try:
            self.sync()
        finally:
            self._is_syncing_only = False
        agree([False, False])

    def _wait_for_work(self) -> None:
        """Wait for the collectives of steps that a framework runs in the background."""

    def _forget_work(self) -> None:
        """Do the same in a job that has failed, and forget their errors."""


def agree(flags: list[bool]) -> list[bool]:
    """Collective. Returns whether any rank has set each flag, once all GPU work has ended well.

    A rank that aborts NCCL can leave wrong data on the others, but it never gets here.
    """
    job, votes = current_job(), np.array(flags, np.uint8)
    for group in job.groups():
        group.gpu.wait_for_matched(group)
    submit(job.world, Kind.ALLREDUCE, votes, IN_PLACE, "commit", Max, Terms("an elastic state"))
    return list(map(bool, votes))
