"""The `ringrun` command."""

import importlib.util
import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ringreduce import horovod_api
from ringreduce._version import __version__
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import LaunchPlan, plan_job
from ringreduce.launch.rank.signals import CAUGHT
from ringreduce.launch.request.flags import CommandLine, parse_flags
from ringreduce.launch.spawn.mpiexec import MpiexecSpawner, find_mpiexec
from ringreduce.launch.supervise.supervisor import Supervisor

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
    plan = plan_job(given.options, given.command, os.environ, survey=not given.dry_run)
    if given.options.mpi_args and not isinstance(plan.spawner, MpiexecSpawner):
        _say("--mpi-args has no effect, since the job starts without MPI")
    if plan.cluster.ssh and _GPUS in os.environ and _GPUS not in given.options.variables:
        _say(f"{_GPUS} applies to this host only. Add `-x {_GPUS}` to set it on all.")
    if given.dry_run or given.options.verbose:
        stream = sys.stdout if given.dry_run else sys.stderr
        print(*_plan_report(plan, given), sep="\n", file=stream, flush=True)
    if given.dry_run:
        return 0
    supervisor = Supervisor(plan, given.options)
    for number in _PASSED_ON:
        # An ignored SIGHUP means nohup, so it stays. An ignored SIGINT only means a background job.
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, supervisor.pass_on)
    outcome = supervisor.run()
    if outcome.explanation:
        _say(outcome.explanation)
    return outcome.status


def _say(text: str) -> None:
    for line in text.splitlines():
        print(f"ringrun: {line}", file=sys.stderr, flush=True)


def _plan_report(plan: LaunchPlan, given: CommandLine) -> Iterator[str]:
    cluster = plan.cluster
    yield f"hosts: {','.join(map(str, cluster.hosts))}{' from Slurm' * cluster.by_slurm}"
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
