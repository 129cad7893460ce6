"""Completes a group's futures, and runs their callbacks, on one thread and in the program's order.

A communication hook can start collectives from a callback. PyTorch runs a callback on whichever
thread comes last, the future's or the caller's, so ranks would pair those calls by chance.
"""

import functools
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.futures import Future

_Job = Callable[[], Any]
_local = threading.local()


def origin_of_callback() -> int | None:
    """If this thread runs the callbacks of a group, return that group's id."""
    return getattr(_local, "origin", None)


class Turns:
    def __init__(self, group_id: int) -> None:
        self._group_id = group_id
        self._jobs: queue.SimpleQueue[_Job | None] | None = None
        self._lock = threading.Lock()

    def for_python(self, job: _Job) -> Future[Any]:
        future = _InTurn(devices=_devices())
        future.turns = self

        def run() -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        self._run_in_turn(run)
        return future

    def for_ddp(self, job: _Job) -> Future[Any]:
        future, begin = _gated(job)
        self._run_in_turn(begin)
        return future

    def close(self) -> None:
        """The thread ends after the jobs that it has."""
        with self._lock:
            jobs, self._jobs = self._jobs, None
        if jobs:
            jobs.put(None)

    def _run_in_turn(self, job: _Job) -> None:
        if origin_of_callback() is not None:  # A callback may wait for futures of its own.
            job()
            return
        with self._lock:
            if self._jobs is None:
                self._jobs = queue.SimpleQueue()
                threading.Thread(target=self._serve, args=[self._jobs], daemon=True).start()
            self._jobs.put(job)

    def _serve(self, jobs: "queue.SimpleQueue[_Job | None]") -> None:
        _local.origin = self._group_id
        while job := jobs.get():
            job()
            del job  # It holds tensors.


class _InTurn(Future[Any]):
    turns: Turns

    def then(self, callback: Callable[[Any], Any]) -> Future[Any]:
        def run() -> Any:
            with suppress(Exception):  # The callback may want to see the error.
                self.wait()  # It is complete by now, but a GPU's stream must still wait for it.
            return callback(self)

        return self.turns.for_python(run)

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self.then(callback)


def aside(job: _Job) -> Future[Any]:
    """Run the job on a thread of its own, since it may wait long for a single rank."""
    future, begin = _gated(job)
    threading.Thread(target=begin, daemon=True).start()
    return future


def _gated(job: _Job) -> tuple[Future[Any], _Job]:
    """DDP's C++ crashes on a future that was given an exception, but not if a callback raised."""
    gate = Future[None](devices=_devices())
    return gate.then(lambda _: job()), functools.partial(gate.set_result, None)


def _devices() -> list[int | str | torch.device]:
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [torch.cuda.current_device()] if on_gpu else []
