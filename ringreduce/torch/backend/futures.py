"""Completes futures, and runs their callbacks, on one thread and in the program's order.

A communication hook can start collectives from a callback. PyTorch runs a callback on whichever
thread comes last, the future's or the caller's, so ranks would pair those calls by chance.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_THREAD_NAME = "ringreduce futures"


class _InTurn(torch.futures.Future[Any]):
    def then(self, callback: Callable[[Any], Any]) -> torch.futures.Future[Any]:
        def run() -> Any:
            with suppress(Exception):  # The callback may want to see the error.
                self.wait()  # It is complete by now, but a GPU's stream must still wait for it.
            return callback(self)

        return for_python(run)

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self.then(callback)


def for_python(job: Callable[[], Any]) -> torch.futures.Future[Any]:
    future = _InTurn(devices=_devices())

    def run() -> None:
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    _run_in_turn(run)
    return future


def for_ddp(job: Callable[[], Any]) -> torch.futures.Future[Any]:
    """DDP's C++ crashes on a future that was given an exception, but not if a callback raised."""
    gate = torch.futures.Future[None](devices=_devices())
    future = gate.then(lambda _: job())
    _run_in_turn(functools.partial(gate.set_result, None))
    return future


def aside(job: Callable[[], Any]) -> torch.futures.Future[Any]:
    """Run the job on a thread of its own, since it may wait long for a single rank."""
    gate = torch.futures.Future[None](devices=_devices())
    future = gate.then(lambda _: job())
    threading.Thread(target=gate.set_result, args=[None], daemon=True).start()
    return future


def is_in_callback() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def _run_in_turn(job: Callable[[], None]) -> None:
    """A callback may wait for futures of its own, so those are completed at once."""
    job() if is_in_callback() else _jobs(os.getpid()).put(job)


def _devices() -> list[int | str | torch.device]:
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return [torch.cuda.current_device()] if on_gpu else []


@functools.cache
def _jobs(_pid: int) -> "queue.SimpleQueue[Callable[[], None]]":
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=run, name=_THREAD_NAME, daemon=True).start()
    return jobs
