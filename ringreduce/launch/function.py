"""`ringreduce.run`, which calls a function on each rank."""

import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ringreduce.core import notices
from ringreduce.launch.own_module import as_main
from ringreduce.launch.rank import protocol
from ringreduce.launch.request.hosts import given_hosts
from ringreduce.launch.request.options import (
    LaunchOptions,
    elastic_options,
    exported_variables,
    split_interfaces,
    split_mpi_args,
)

_T = TypeVar("_T")
_Path = str | os.PathLike[str]

# A chunk must fit in a pipe, since MPICH's launcher gives up on a rank that is slow to read.
_CHUNK_BYTES = 1 << 15
# Open MPI 5.0 drops input for another host if it reads over 4,096 bytes at once.
_REMOTE_CHUNK_BYTES = 4000
# These are horovod.run's names for the fields of ElasticOptions.
_ELASTIC = {
    "min_np": "least",
    "min_num_proc": "least",
    "max_np": "most",
    "max_num_proc": "most",
    "host_discovery_script": "discovery_script",
    "slots": "slots_per_host",
    "elastic_timeout": "timeout",
    "reset_limit": "reset_limit",
    "cooldown_range": "cooldown",
}


def run(
    func: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    *,
    np: int | None = None,
    hosts: str | None = None,
    hostfile: _Path | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: _Path | None = None,
    output_filename: _Path | None = None,
    verbose: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    no_mpi: bool = False,
    **horovod_only: Any,
) -> list[_T]:
    """Call `func(*args, **kwargs)` on each rank of a new job, and return the results by rank.

    The function calls `init()` itself. If it raises, the job ends and the first rank's exception is
    raised here. The options are `ringrun`'s, under the names that `horovod.run` gives them.
    An elastic job returns the results of the workers that are left at its end.

    The function, its arguments and its results travel by cloudpickle, so hosts need share only the
    modules that it imports. With MPI they pass through `mpiexec`, which is slow, so load large data
    inside the function. What a script defines arrives by value, and a rank's `multiprocessing`
    cannot pickle that; import it from a module. `use_gloo`, `use_mpi` and `disable_cache` have no
    effect.
    """
    # These are imported late, since every rank imports this module and few call this function.
    from ringreduce.launch.elastic.supervisor import ElasticSupervisor
    from ringreduce.launch.exchange import CallExchange, pickled_call
    from ringreduce.launch.plan import plan_job
    from ringreduce.launch.supervise.supervisor import Supervisor

    _check_horovod_only(horovod_only)
    listed = given_hosts(hosts, hostfile)
    words, exported = split_mpi_args(mpi_args or "")
    interfaces = network_interfaces or network_interface or []
    ranks = _ranks(num_proc, np)
    asked = {_ELASTIC[n]: v for n, v in horovod_only.items() if n in _ELASTIC and v is not None}
    elastic = elastic_options(asked, ranks)
    if asked and not elastic:
        raise ValueError("give min_num_proc too, which makes the job elastic, or drop its options")
    options = LaunchOptions(
        ranks=ranks or (elastic.least if elastic else None if listed else 1),
        elastic=elastic,
        hosts=listed,
        ssh_port=ssh_port,
        ssh_identity_file=os.fspath(ssh_identity_file) if ssh_identity_file else None,
        interfaces=split_interfaces([interfaces] if isinstance(interfaces, str) else interfaces),
        start_timeout=start_timeout,
        no_mpi=no_mpi,
        mpi_args=words,
        variables=exported_variables(exported, os.environ),
        output_folder=os.fspath(output_filename) if output_filename else None,
        verbose=bool(verbose),
    )
    # The call may need modules that only this path leads to.
    call = pickle.dumps((sys.path, pickled_call(func, args, kwargs)))
    command = [executable or sys.executable, *as_main("ringreduce.launch.rank.worker")]
    if elastic:
        exchange = CallExchange()
        command.append(protocol.HAS_OWN_CALL)  # Workers start at different times.
        supervisor = ElasticSupervisor(options, command, os.environ, exchange.on_report, None, call)
        outcome = supervisor.run()
        last = [each.number for each in supervisor.coordinator.members] or sorted(exchange.results)
        numbers = [number for number in last if number in exchange.results] or [0]
    else:
        plan = plan_job(options, command, os.environ)
        is_here = plan.cluster.hosts[0].name not in plan.cluster.remote_names
        exchange = CallExchange(call, _CHUNK_BYTES if is_here else _REMOTE_CHUNK_BYTES)
        outcome = Supervisor(plan, options, exchange.on_report).run()
        numbers = list(range(plan.cluster.ranks))
    return exchange.results_of(numbers, outcome)


def _ranks(num_proc: int | None, np: int | None) -> int | None:
    if None not in (num_proc, np) and num_proc != np:
        raise ValueError(f"np is {np} and num_proc is {num_proc}. Pass only one of them.")
    ranks = num_proc if np is None else np
    if ranks is not None and (not hasattr(ranks, "__index__") or ranks < 1):
        raise ValueError(f"np must be a whole number from 1, not {ranks!r}")
    return None if ranks is None else int(ranks)


def _check_horovod_only(given: Mapping[str, Any]) -> None:
    for name in given:
        if name not in {*_ELASTIC, "use_gloo", "use_mpi", "disable_cache"}:
            raise TypeError(f"run() got an unexpected keyword argument {name!r}")
    if unused := [name for name in ("use_gloo", "disable_cache") if given.get(name)]:
        notices.configure(None)
        notices.logger.warning("these have no effect in ringreduce: %s", ", ".join(unused))
