"""What a call on the process group returns."""

import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from ringreduce._native import Status, Ticket
from ringreduce.core.collectives.handles import poll, synchronize
from ringreduce.core.errors import RingReduceError
from ringreduce.core.groups.calls import FOR_TWO
from ringreduce.core.groups.stalls import StallWatch
from ringreduce.core.settings import Settings
from ringreduce.torch import bridge
from ringreduce.torch.backend import futures


@dataclass(frozen=True)
class _TorchsTimeout(Settings):
    DEADLINE = "A timeout that was given to torch.distributed"


def with_timeout(settings: Settings, timeout: timedelta) -> Settings:
    return replace(_TorchsTimeout(**vars(settings)), timeout=timeout.total_seconds())


class Backlog:
    """This holds a group's calls whose results must still be copied or combined.

    A program may wait only for its last call, or for a barrier, and expect all results then.
    """

    def __init__(self, group_id: int) -> None:
        self.turns = futures.Turns(group_id)
        self.works: deque[TorchWork] = deque()

    def deliver_ended(self) -> None:
        with suppress(IndexError):  # It is empty, perhaps through another thread.
            while (first := self.works[0]).has_ended():
                with suppress(RingReduceError):  # The Work keeps its error.
                    first.deliver()
                with suppress(ValueError):
                    self.works.remove(first)


class TorchWork(torch.distributed.Work):
    _error: RingReduceError | None = None
    _future: torch.futures.Future[Any] | None = None

    def __init__(
        self, backlog: Backlog, inputs: list[Tensor], outputs: list[Tensor], ticket: Ticket | None
    ) -> None:
        """With no ticket, the call has been completed already."""
        super().__init__()
        self._backlog, self._inputs, self._outputs = backlog, inputs, outputs
        self._ticket, self._waiting = ticket, threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._ticket:
            if timeout:
                self.limit(timeout)
            self.deliver()
        if self._backlog.works:
            self._backlog.deliver_ended()
        return True

    def deliver(self) -> None:
        assert self._ticket
        with self._waiting, bridge.stream_of(self._inputs):
            try:
                synchronize(self._ticket)
            except RingReduceError as error:
                self._error = error
                raise

    def has_ended(self) -> bool:
        return not self._ticket or self._ticket.status is not Status.PENDING

    def limit(self, timeout: timedelta) -> None:
        assert self._ticket
        group = self._ticket.group
        settings = with_timeout(group.settings, timeout)
        self._ticket.watch = StallWatch(group.roster, settings, group.rendezvous)

    def is_completed(self) -> bool:
        try:
            return not self._ticket or (poll(self._ticket) and self.wait())
        except RingReduceError as error:
            self._error = error
            return True

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> RingReduceError | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            # When C++ calls this, the nearest Python code is far off, and does not name it.
            caller = sys._getframe().f_back
            is_for_python = caller and "get_future" in caller.f_code.co_names
            turns = self._backlog.turns
            make = turns.for_python if is_for_python else turns.for_ddp
            is_for_two = self._ticket and self._ticket.call[0] in FOR_TWO
            self._future = (futures.aside if is_for_two else make)(self.result)
        return self._future

    def _source_rank(self) -> int:
        return self._ticket.peer if self._ticket else -1

    source_rank = _source_rank
