"""The actor in which a worker runs, and the driver's side of its errors and callbacks."""

import os
import pickle
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import ray
from ray.exceptions import RayTaskError
from ray.util.queue import Queue

from ringreduce.job.lifecycle import shutdown
from ringreduce.launch.errors import LaunchError, RankTraceback
from ringreduce.launch.seats import Seat
from ringreduce.launch.spawn.lines import Lines
from ringreduce.ray import ray_logger

Callback = Callable[[Any], object]


class _Failure(Exception):
    """Holds a traceback and a pickle, since Ray reports an error that does not load as its own."""


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = ray.cloudpickle.dumps(error)
        raise _Failure(traceback.format_exc().rstrip(), pickled) from None


def exception_in(error: RayTaskError) -> tuple[BaseException, str]:
    """Return what the worker raised, and its traceback."""
    if not isinstance(error.cause, _Failure):
        return error.cause, str(error)
    where, pickled = error.cause.args
    try:
        return pickle.loads(pickled), where
    except Exception:
        return LaunchError(where.rpartition("\n")[2]), where


class RayWorker:
    def __init__(self) -> None:
        self._executable: Any = None

    def whereabouts(self) -> tuple[str, Seat]:
        node, gpus = ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))
        return socket.gethostname(), Seat(node, ray.util.get_node_ip_address(), gpus)

    def host_meeting(self, size: int) -> dict[str, str]:
        """A worker does this, since the workers may be unable to reach a driver outside Ray."""
        self._lines = Lines(ray.util.get_node_ip_address())
        self._lines.expect(range(size))
        self._lines.host_meetings()
        return self._lines.variables

    def set_variables(self, variables: dict[str, str]) -> None:
        os.environ.update(variables)

    def make(self, make_executable: Callable[[], Any]) -> None:
        with _as_failure():
            self._executable = make_executable()

    def execute(self, fn: Callable[[Any], Any], queue: Queue | None = None) -> Any:
        ray_logger._queue = queue
        return fn(self._executable)

    def execute_checked(self, fn: Callable[[Any], Any], queue: Queue | None) -> Any:
        with _as_failure():
            return self.execute(fn, queue)

    def leave(self) -> None:
        shutdown()


def actor_class(**options: Any) -> Any:
    return ray.remote(RayWorker).options(max_restarts=0, **options)


def raise_for(who: str, error: Exception) -> NoReturn:
    """Raise the worker's own exception, or say that the worker was lost."""
    if isinstance(error, RayTaskError):
        raised, where = exception_in(error)
        raise raised from RankTraceback(f"from {who}:\n{where}")
    raise LaunchError(f"{who} was lost. Ray says: {error}") from None


@contextmanager
def serving(callbacks: Sequence[Callback] | None) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield the queue for the workers, and a function that passes on what they have logged."""
    if not callbacks:
        yield None, lambda: None
        return
    queue = Queue(actor_options={"num_cpus": 0})

    def pass_on() -> None:
        for value in queue.get_nowait_batch(queue.size()):
            for callback in callbacks:
                callback(value)

    try:
        yield queue, pass_on
        pass_on()
    finally:
        queue.shutdown(force=True)
