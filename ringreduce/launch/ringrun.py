"""The `ringrun` command."""

import importlib.util
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from ringreduce import horovod_api
from ringreduce._version import __version__
from ringreduce.launch.elastic.supervisor import ElasticSupervisor
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import LaunchPlan, plan_job
from ringreduce.launch.rank.signals import CAUGHT
from ringreduce.launch.request.flags import CommandLine, parse_flags
from ringreduce.launch.spawn.mpiexec import MpiexecSpawner, find_mpiexec
from ringreduce.launch.supervise.output import Output
from ringreduce.launch.supervise.supervisor import Outcome, Supervisor

_PASSED_ON = (*CAUGHT, signal.SIGTSTP)
_GPUS = "CUDA_VISIBLE_DEVICES"
_FRAMEWORKS = {"PyTorch": "torch", "TensorFlow": "tensorflow", "Keras": "keras", "JAX": "jax"}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    _open_closed_streams()
    try:
        sys.exit(_run(parse_flags(argv, os.environ)))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # This follows `| head`. Python would complain again in a normal exit.
        os._exit(128 + signal.SIGPIPE)
    except (LaunchError, OSError, ValueError) as error:
        _say(str(error))
        sys.exit(1)


def _open_closed_streams() -> None:
    """A daemon may start us without them, and the next file to be opened would take their place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
        if descriptor:
            setattr(sys, ("stdout", "stderr")[descriptor - 1], os.fdopen(descriptor, "w"))
    os.close(descriptor)


def _run(given: CommandLine) -> int:
    if given.check_build:
        print(*_build_report(), sep="\n")
        return 0
    if given.without_effect:
        _say(f"these have no effect in ringreduce: {', '.join(given.without_effect)}")
    if given.dry_run:
        print(*_plan_report(_plan(given), given), sep="\n", flush=True)
        return 0
    for restarts in range(given.max_restarts + 1):
        outcome = _attempt(given, is_first=not restarts)
        if outcome.explanation:
            _say(outcome.explanation)
        if not outcome.status or outcome.was_asked_for:
            break
        if restarts < given.max_restarts:
            _say(f"starting the job again, which is restart {restarts + 1} of {given.max_restarts}")
    return outcome.status


def _plan(given: CommandLine) -> LaunchPlan:
    options = given.options
    if options.elastic:  # Only a dry run plans it, to show the first hosts.
        options = replace(options, no_mpi=True, ranks=options.ranks or options.elastic.least)
    plan = plan_job(options, given.command, os.environ, survey=not given.dry_run)
    if options.mpi_args and not isinstance(plan.spawner, MpiexecSpawner):
        _say("--mpi-args has no effect, since the job starts without MPI")
    if plan.cluster.ssh and _GPUS in os.environ and _GPUS not in options.variables:
        _say(f"{_GPUS} applies to this host only. Add `-x {_GPUS}` to set it on all.")
    return plan


def _attempt(given: CommandLine, is_first: bool) -> Outcome:
    supervisor = _supervisor_for(given, is_first)
    # An ignored SIGHUP means nohup, so it stays. An ignored SIGINT only means a background job.
    is_kept = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    numbers = [number for number in _PASSED_ON if number != signal.SIGHUP or not is_kept]
    before = {number: signal.signal(number, supervisor.pass_on) for number in numbers}
    outcome = supervisor.run()
    if given.max_restarts:
        for number, handler in before.items():
            signal.signal(number, handler)
    return outcome._replace(was_asked_for=outcome.was_asked_for or supervisor.was_told_to_stop)


def _supervisor_for(given: CommandLine, is_first: bool) -> Supervisor:
    options = given.options
    if options.elastic:
        output = Output(options, options.ranks or 1, goes_on=not is_first)
        return ElasticSupervisor(options, given.command, os.environ, output=output)
    plan = _plan(given)
    if options.verbose:
        print(*_plan_report(plan, given), sep="\n", file=sys.stderr, flush=True)
    return Supervisor(plan, options, output=Output(options, plan.cluster.ranks, not is_first))


def _say(text: str) -> None:
    for line in text.splitlines():
        print(f"ringrun: {line}", file=sys.stderr, flush=True)


def _plan_report(plan: LaunchPlan, given: CommandLine) -> Iterator[str]:
    cluster = plan.cluster
    if (elastic := given.options.elastic) and elastic.discovery_script:
        yield f"hosts: from {elastic.discovery_script}, which a dry run does not start"
    else:
        yield f"hosts: {','.join(map(str, cluster.hosts))}{' from Slurm' * cluster.by_slurm}"
    if elastic:
        yield f"elastic: {elastic.least} to {elastic.most or 'all'} workers"
    if cluster.ssh:
        yield f"ssh: {shlex.join(cluster.ssh.command)}"
    if cluster.network:
        for machine, interfaces in zip(cluster.machines, cluster.network.interfaces, strict=True):
            yield f"network on {machine.name}: {', '.join(map(str, interfaces))}"
    for name, value in given.options.variables.items():
        yield f"variable: {name}={shlex.quote(value)}"
    yield f"launcher: {shlex.join(plan.spawner.command_for(0))}"
    yield f"each rank: {shlex.join(given.command)}"


def _build_report() -> Iterator[str]:
    """The layout is horovodrun's, since scripts search it for the [X] marks."""

    def line(name: str, available: object) -> str:
        return f"    [{'X' if available else ' '}] {name}"

    mpiexec = find_mpiexec(os.environ)
    yield f"ringreduce v{__version__}:\n\nAvailable Frameworks:"
    yield line("NumPy", True)
    for name, module in _FRAMEWORKS.items():
        yield line(name, importlib.util.find_spec(module))
    yield "\nAvailable Controllers:"
    yield line(f"MPI ({mpiexec.flavor.value}, {mpiexec.path})" if mpiexec else "MPI", mpiexec)
    yield line("TCP", True)
    yield "\nAvailable Tensor Operations:"
    yield line("NCCL", horovod_api.nccl_built())
    yield line("MPI", mpiexec)
