"""`RayExecutor`, with the arguments and methods that Horovod's has."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from ringreduce.core import notices
from ringreduce.core.checks import non_negative, whole_number
from ringreduce.core.settings import read_settings
from ringreduce.launch.request.options import ElasticOptions
from ringreduce.launch.seats import with_our_settings
from ringreduce.ray.actor import Callback, serving
from ringreduce.ray.elastic import ElasticRun
from ringreduce.ray.fixed import FixedWorkers, Placement


class _Settings(NamedTuple):
    placement_group_timeout_s: float = 100
    nics: Iterable[str] | None = None


class RayExecutor:
    """Makes a job of Ray actors. Give `num_workers`, `num_hosts` or `min_workers`.

    Args:
        settings: what `create_settings` returns.
        num_workers: how many workers to pack onto as few nodes as possible.
        num_hosts: how many nodes to use, with `num_workers_per_host` on each.
        gpus_per_worker: how many GPUs each worker gets with `use_gpu`. The default is 1.
        use_current_placement_group: put `num_workers` in the caller's group, as under Ray Tune.
        min_workers: makes the job elastic, with up to `max_workers` or all that Ray has room for.
        reset_limit: how often an elastic job may change its workers.
        cooldown_range: the shortest and the longest wait, in seconds, to replace a lost worker.
        elastic_timeout: how many seconds an elastic job waits for `min_workers`.
    """

    def __init__(
        self,
        settings: Any = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        self._settings = _Settings() if settings is None else settings
        if not isinstance(self._settings, _Settings):
            raise TypeError(f"settings must come from create_settings(), but is {settings!r}")
        least = 1 if min_workers is None and max_workers else min_workers
        if [num_workers, num_hosts, least].count(None) != 2:
            raise ValueError("give exactly one of num_workers, num_hosts and min_workers")
        if gpus_per_worker is not None and bool(gpus_per_worker) != bool(use_gpu):
            raise ValueError("use_gpu=True and a gpus_per_worker above 0 go together")
        if not override_discovery:
            raise ValueError("Ray finds the room for the workers. Leave out override_discovery.")
        self._resources = {
            "CPU": non_negative(cpus_per_worker, "cpus_per_worker"),
            "GPU": non_negative(gpus_per_worker or int(use_gpu), "gpus_per_worker"),
        }
        self._elastic: ElasticOptions | None = None
        self._fixed: FixedWorkers | None = None
        self._started: tuple[Callable[[], Any], dict[str, str]] | None = None
        timeout = self._settings.placement_group_timeout_s
        if least is not None:
            if self._resources["GPU"] % 1:
                raise ValueError("an elastic job's local ranks are its GPUs. Give each whole ones.")
            if max_workers is None and not any(self._resources.values()):
                raise ValueError("Ray has endless room for workers with no CPU. Give max_workers.")
            low, high = cooldown_range or (None, None)
            self._elastic = ElasticOptions(
                least := whole_number(least, "min_workers", 1),
                None if max_workers is None else whole_number(max_workers, "max_workers", least),
                timeout=non_negative(elastic_timeout, "elastic_timeout"),
                reset_limit=reset_limit and whole_number(reset_limit, "reset_limit", 0),
                cooldown=None if low is None or high is None else (low, high),
            )
        elif num_hosts is not None:
            hosts = whole_number(num_hosts, "num_hosts", 1)
            each = whole_number(num_workers_per_host, "num_workers_per_host", 1)
            placement = Placement(hosts, each, "STRICT_SPREAD", False, timeout)
            self._fixed = FixedWorkers(placement, self._resources)
        else:
            workers = whole_number(num_workers, "num_workers", 1)
            placement = Placement(workers, 1, "PACK", use_current_placement_group, timeout)
            self._fixed = FixedWorkers(placement, self._resources)

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Any:
        """Say how long to wait for room, and which network interface to use.

        The first three do nothing: there is no ssh, and `RINGREDUCE_TIMEOUT` limits `init()`.
        """
        return _Settings(non_negative(placement_group_timeout_s, "placement_group_timeout_s"), nics)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, str] | None = None,
    ) -> None:
        """Start the workers, each with an instance of `executable_cls` for `execute`."""
        if self._fixed and self._fixed.actors:
            raise RuntimeError("the workers are running already. Call shutdown() first.")
        variables = with_our_settings(extra_env_vars, self._settings.nics)
        notices.configure(read_settings(variables).log_level)
        make = _call_of(executable_cls or type(None), executable_args, executable_kwargs)
        if not ray.is_initialized():
            ray.init()
        if self._fixed:
            self._fixed.start(make, variables)
        self._started = make, variables

    def run(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> list[Any]:
        """Call `fn(*args, **kwargs)` on every worker, and return the results by rank.

        If it raises, the first rank's exception is raised here. Each of the `callbacks` is called
        here with every value that a worker passes to `ray_logger.log`.
        """
        call = _call_of(fn, args, kwargs)
        return self.execute(lambda _: call(), callbacks)

    def execute(
        self, fn: Callable[[Any], Any], callbacks: Sequence[Callback] | None = None
    ) -> list[Any]:
        """This is like `run`, but calls `fn` with each worker's instance of `executable_cls`."""
        if not self._elastic or not self._started:
            return self._workers().execute(fn, callbacks, slice(None))
        make, variables = self._started
        with serving(callbacks) as (queue, pass_on):
            job = ElasticRun(self._elastic, self._resources, variables)
            return job.run(lambda _: fn(make()), queue, pass_on)

    def execute_single(self, fn: Callable[[Any], Any]) -> Any:
        """This is like `execute`, but on rank 0 alone."""
        return self._workers().execute(fn, None, slice(1))[0]

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """This is like `run`, but returns at once, with a reference for `ray.get` for each rank."""
        call = _call_of(fn, args, kwargs)
        return [actor.execute.remote(lambda _: call()) for actor in self._workers().actors]

    def shutdown(self) -> None:
        """End the workers, and give their room back."""
        self._started = None
        if self._fixed:
            self._fixed.shutdown()

    def _workers(self) -> FixedWorkers:
        if self._elastic and self._started:
            raise NotImplementedError("an elastic job's workers end with each call. Use run().")
        if not (self._fixed and self._fixed.actors):
            raise RuntimeError("there are no workers, or an error has ended them. Call start().")
        return self._fixed


def _call_of(
    fn: Callable[..., Any], args: Iterable[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[], Any]:
    return functools.partial(fn, *(() if args is None else args), **(kwargs or {}))
