"""A job of a fixed size, whose actors keep their state from one call to the next."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ringreduce.core.errors import MismatchError, RankLostError, StallError
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import unused_port
from ringreduce.launch.seats import variables_among
from ringreduce.ray.actor import Callback, actor_class, exception_in, raise_for, serving

_SECONDS_FOR_THE_OTHERS = 3
_OTHERS_FAULT = MismatchError, RankLostError, StallError


class Placement(NamedTuple):
    bundles: int
    workers_per_bundle: int
    strategy: str
    may_use_current_group: bool
    timeout: float


class FixedWorkers:
    def __init__(self, placement: Placement, resources: dict[str, float]) -> None:
        self._placement, self._resources = placement, resources
        self.actors: list[Any] = []  # by rank
        self._names: list[str] = []
        self._own_group: Any = None

    def start(self, make_executable: Callable[[], Any], variables: dict[str, str]) -> None:
        try:
            self._create()
            size, found = len(self.actors), self._wait_until_placed()
            nodes = list(dict.fromkeys(seat.node for _, seat in found))
            order = sorted(range(size), key=lambda each: nodes.index(found[each][1].node))
            self.actors, seats = [self.actors[n] for n in order], [found[n][1] for n in order]
            self._names = [f"rank {rank} on {found[n][0]}" for rank, n in enumerate(order)]
            variables = variables | self._collect([self.actors[0].host_meeting.remote(size)])[0]
            port = unused_port()
            for rank, actor in enumerate(self.actors):
                actor.set_variables.remote(variables_among(seats, rank, port) | variables)
            self._collect([actor.make.remote(make_executable) for actor in self.actors])
        except BaseException:
            self._kill()
            raise

    def execute(
        self, fn: Callable[[Any], Any], callbacks: Sequence[Callback] | None, ranks: slice
    ) -> list[Any]:
        with serving(callbacks) as (queue, pass_on):
            shared = ray.put(fn)
            calls = [actor.execute_checked.remote(shared, queue) for actor in self.actors[ranks]]
            return self._collect(calls, pass_on)

    def shutdown(self) -> None:
        if calls := [actor.leave.remote() for actor in self.actors]:  # That ends a timeline.
            ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_FOR_THE_OTHERS)
        self._kill()

    def _create(self) -> None:
        bundles, each, strategy, may_use_current_group, _ = self._placement
        group = ray.util.get_current_placement_group() if may_use_current_group else None
        if group is None:
            bundle = {name: amount * each for name, amount in self._resources.items() if amount}
            group = self._own_group = ray.util.placement_group([bundle] * bundles, strategy)
        for number in range(bundles * each):
            bundle_index = number // each if self._own_group else -1
            kind = actor_class(
                num_cpus=self._resources["CPU"],
                num_gpus=self._resources["GPU"],
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle_index, False),
            )
            self.actors.append(kind.remote())
            self._names.append(f"worker {number}")

    def _wait_until_placed(self) -> list[Any]:
        calls, timeout = (
            [each.whereabouts.remote() for each in self.actors],
            self._placement.timeout,
        )
        if ray.wait(calls, num_returns=len(calls), timeout=timeout)[1]:
            self._kill()
            needs = " and ".join(f"{n:g} {name}" for name, n in self._resources.items() if n)
            has = " and ".join(
                f"{ray.cluster_resources().get(n, 0):g} {n}" for n in self._resources
            )
            apart = f" on {self._placement.bundles} nodes" * (self._placement.strategy != "PACK")
            raise LaunchError(
                f"Ray found no room within {timeout:g} s for {len(calls)} workers{apart}, with "
                f"{needs} each. The cluster has {has} in all. Ask for less, free or add nodes, or "
                "raise placement_group_timeout_s."
            )
        return self._collect(calls)

    def _collect(self, calls: list[Any], pass_on: Callable[[], None] = lambda: None) -> list[Any]:
        """The calls are by rank. After an error the actors stay only if all are idle and alive."""
        pending, give_up_at = calls, math.inf
        results: dict[Any, Any] = {}
        errors: list[tuple[str, Exception]] = []
        try:
            while pending and time.monotonic() < give_up_at:
                done, pending = ray.wait(pending, num_returns=len(pending), timeout=0.1)
                for call in done:
                    try:
                        results[call] = ray.get(call)
                    except RayError as error:
                        errors.append((self._names[calls.index(call)], error))
                        give_up_at = min(give_up_at, time.monotonic() + _SECONDS_FOR_THE_OTHERS)
                pass_on()
        finally:
            if pending or any(not isinstance(error, RayTaskError) for _, error in errors):
                self._kill()
        if errors:
            raise_for(*min(errors, key=lambda each: _follows_another(each[1])))
        return [results[call] for call in calls]

    def _kill(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())
        if self._own_group:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None


def _follows_another(error: Exception) -> bool:
    return isinstance(error, RayTaskError) and isinstance(exception_in(error)[0], _OTHERS_FAULT)
