"""An elastic job on Ray. It always asks for the workers that it lacks, and Ray finds the room."""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ringreduce.core.notices import logger
from ringreduce.core.process.invitation import WORKER_VARIABLE
from ringreduce.core.settings import read_settings
from ringreduce.job.lifecycle import shutdown
from ringreduce.launch.elastic.calls import WorkerCalls
from ringreduce.launch.elastic.coordinator import Coordinator, Phase, Worker
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.rank.environment import place_of
from ringreduce.launch.request.options import ElasticOptions
from ringreduce.launch.spawn.lines import Lines
from ringreduce.ray.actor import actor_class, exception_in, raise_for

_TICK_SECONDS = 0.02
_SECONDS_TO_GATHER = 3  # The first job waits this long after each worker for the next.
_COOLDOWN = (1.0, 60.0)
# The coordinator's messages name ringrun's flags.
_ARGUMENTS = {
    "--min-np": "min_workers",
    "--elastic-timeout": "elastic_timeout",
    "--reset-limit": "reset_limit",
    "--blacklist-cooldown-range": "cooldown_range",
}


class ElasticRun:
    """One call of a function. Its actors end with it."""

    def __init__(
        self, options: ElasticOptions, resources: dict[str, float], variables: dict[str, str]
    ) -> None:
        self._options, self._variables = options, variables
        # With this, a worker sees all of its node's GPUs, among which its local rank picks its own.
        shows_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        self._kind = actor_class(
            num_cpus=resources["CPU"],
            num_gpus=resources["GPU"],
            runtime_env=shows_gpus if resources["GPU"] else None,
        )
        self._addresses: dict[str, str] = {}  # by host
        self._coordinator = Coordinator(
            options, read_settings(variables), _say, self._addresses.__getitem__, self._evict
        )
        self._calls = WorkerCalls(self._coordinator)
        self._requests: dict[Any, Any] = {}  # These actors wait for room, by their first call.
        self._running: dict[Any, Worker] = {}  # by the call of the function
        self._actors: dict[Worker, tuple[Any, int]] = {}  # Each has its slot on its host.
        self._results: dict[Worker, Any] = {}
        self._numbers, self._losses = itertools.count(), 0
        self._began = self._last_arrival = self._ask_again_at = time.monotonic()

    def run(self, work: Callable[[Any], Any], queue: Any, pass_on: Callable[[], None]) -> list[Any]:
        coordinator, self._call = self._coordinator, (ray.put(_then_leave(work)), queue)
        with ExitStack() as stack:
            self._lines = stack.enter_context(closing(Lines(ray.util.get_node_ip_address())))
            stack.callback(self._calls.close)
            stack.callback(self._kill_all)
            while not coordinator.is_over:
                self._ask_for_workers()
                self._take_news()
                pass_on()
                try:
                    coordinator.advance(time.monotonic(), self._expects_more())
                except LaunchError as error:
                    raise LaunchError(_in_rays_words(str(error))) from None
        last = coordinator.members or list(self._results)
        needed = last[:1] if coordinator.has_finished else last
        if not all(each in self._results for each in needed):
            lost = "; ".join(
                f"{each} {each.why_gone}" for each in last if each not in self._results
            )
            raise LaunchError(f"no worker could take the place of those that were lost: {lost}.")
        return [self._results[each] for each in last if each in self._results]

    def _ask_for_workers(self) -> None:
        """With no upper limit, one more than there is room for shows when room appears."""
        least, have = self._options.least or 1, len(self._coordinator.workers)
        wanted = self._options.most or max(least, have + 1)
        if self._coordinator.wants_workers and time.monotonic() >= self._ask_again_at:
            for _ in range(wanted - have - len(self._requests)):
                actor = self._kind.remote()
                self._requests[actor.whereabouts.remote()] = actor

    def _expects_more(self) -> bool:
        have = len(self._coordinator.workers)
        if self._coordinator.members or have == self._options.most:
            return False
        if have < (least := self._options.least or 1):
            if time.monotonic() - self._began < self._options.timeout:
                return True
            raise LaunchError(
                f"Ray found room for {have} of the {least} min_workers within the elastic_timeout "
                f"of {self._options.timeout:g} s. Ask for less, or free or add nodes."
            )
        return time.monotonic() - self._last_arrival < _SECONDS_TO_GATHER

    def _take_news(self) -> None:
        if not (calls := [*self._requests, *self._running]):
            time.sleep(_TICK_SECONDS)
        done = ray.wait(calls, timeout=_TICK_SECONDS)[0] if calls else []
        self._calls.take_messages(self._lines)
        for call in done:
            if call in self._requests:
                self._take_arrival(call)
            elif call in self._running:
                self._take_end(call)

    def _take_arrival(self, call: Any) -> None:
        actor, self._last_arrival = self._requests.pop(call), time.monotonic()
        try:
            _, seat = ray.get(call)
        except RayError as error:
            _say(f"a worker could not start: {error}")
            self._cool_down()
            return
        number, host = next(self._numbers), seat.address
        worker = Worker(number, host, functools.partial(self._calls.tell, number))
        taken = {slot for other, (_, slot) in self._actors.items() if other.host == host}
        slot = min(set(range(len(taken) + 1)) - taken)
        self._addresses[host], self._actors[worker] = host, (actor, slot)
        self._coordinator.add(worker)
        rank, hosts = self._coordinator.place_for(worker)
        place = place_of([rank, len(hosts), slot, hosts.count(host)])
        variables = self._variables | self._lines.variables | {"HOROVOD_ELASTIC": "1"}
        actor.set_variables.remote(variables | {name: str(n) for name, n in place.items()})
        actor.execute.remote(functools.partial(_take_slot, number, slot))
        self._running[actor.execute_checked.remote(*self._call)] = worker

    def _take_end(self, call: Any) -> None:
        worker = self._running.pop(call)
        try:
            self._results[worker] = ray.get(call)
            self._coordinator.remove(worker, "has returned", has_left_in_order=True)
        except RayError as error:
            if not isinstance(error, RayTaskError):
                why = "was lost, since its actor has died"
            elif worker.has_state and worker.phase is not Phase.GONE:
                raise_for(self._name_of(worker), error)
            else:
                why = f"could not join: {exception_in(error)[0]!r}"
            if not self._coordinator.will_report(worker):
                _say(f"{worker} {why}")
            self._coordinator.remove(worker, why)
        self._evict(worker)

    def _name_of(self, worker: Worker) -> str:
        members = self._coordinator.members
        return f"rank {members.index(worker)}, {worker}" if worker in members else str(worker)

    def _evict(self, worker: Worker) -> None:
        if worker in self._actors:
            ray.kill(self._actors.pop(worker)[0])
            self._calls.hang_up(worker.number)
            self._running = {call: each for call, each in self._running.items() if each != worker}
            self._cool_down()

    def _cool_down(self) -> None:
        """A worker that fails whenever it starts must not keep the others from training."""
        low, high = self._options.cooldown or _COOLDOWN
        if time.monotonic() - self._ask_again_at > 10 * high:
            self._losses = 0
        self._ask_again_at = time.monotonic() + min(high, math.ldexp(low, min(self._losses, 30)))
        self._losses += 1

    def _kill_all(self) -> None:
        for actor in [*self._requests.values(), *(actor for actor, _ in self._actors.values())]:
            ray.kill(actor)
        # A worker whose line is closed first would print that it has been dropped.
        if calls := list(self._running):
            ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_GATHER)


def _take_slot(number: int, slot: int, _: object) -> None:
    """The slot is the local rank. With a GPU, it is that GPU's place among those in view."""
    if gpus := list(map(str, ray.get_gpu_ids())):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        slot = visible.split(",").index(gpus[0]) if visible else int(gpus[0])
    os.environ.update({WORKER_VARIABLE: f"{number} {slot}", "HOROVOD_LOCAL_RANK": str(slot)})


def _then_leave(work: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def call(executable: Any) -> Any:
        result = work(executable)
        shutdown()
        return result

    return call


def _in_rays_words(text: str) -> str:
    for flag, argument in _ARGUMENTS.items():
        text = text.replace(flag, argument)
    return text


def _say(text: str) -> None:
    logger.warning("%s", _in_rays_words(text))
