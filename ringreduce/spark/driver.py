"""`ringreduce.spark.run`. The driver follows the job as ringrun does, and Spark stands for ssh."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, TextIO, TypeVar

from pyspark import SparkContext

from ringreduce.core.checks import non_negative, whole_number
from ringreduce.core.settings import read_settings
from ringreduce.launch.exchange import CallExchange, pickled_call
from ringreduce.launch.plan import LaunchPlan
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.seats import with_our_settings
from ringreduce.launch.supervise.output import Output
from ringreduce.launch.supervise.supervisor import Supervisor
from ringreduce.spark.spawner import SparkSpawner

_T = TypeVar("_T")


def run(
    fn: Callable[..., _T],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[_T]:
    """Call `fn(*args, **kwargs)` in each task of a barrier stage, and return the results by rank.

    The function calls `init()` itself. If it raises, the job ends and the first rank's exception is
    raised here. The job needs no MPI, so `use_mpi`, `use_gloo` and `extra_mpi_args` do nothing.

    Args:
        num_proc: the number of ranks. The default is Spark's default parallelism.
        start_timeout: how many seconds to wait for Spark to start all tasks. The default is 600.
        env: variables to set in each rank.
        stdout: where the ranks' output goes, in place of the driver's own. `stderr` is alike.
        nics: the network interface for the ranks to use.
        executable: the Python that runs each rank. The default is the executor's.
    """
    if (context := SparkContext._active_spark_context) is None:
        raise RuntimeError(
            "there is no Spark context. Call SparkSession.builder.getOrCreate() first. Spark "
            "Connect has no barrier mode, and so cannot run a job."
        )
    ranks = context.defaultParallelism if num_proc is None else num_proc
    ranks = whole_number(ranks, "num_proc", 1)
    if start_timeout is None:
        start_timeout = float(os.environ.get("HOROVOD_SPARK_START_TIMEOUT", 600))
    non_negative(start_timeout, "start_timeout")
    variables, call = with_our_settings(env, nics), pickled_call(fn, args, kwargs)
    settings = read_settings(variables)
    options = LaunchOptions(ranks, timestamps=prefix_output_with_timestamp, verbose=verbose > 1)
    with redirect_stdout(stdout or sys.stdout), redirect_stderr(stderr or sys.stderr):
        output = Output(options, ranks)
    spawner = SparkSpawner(context, ranks, start_timeout, call, variables, executable, output.say)
    plan, exchange = LaunchPlan(spawner, spawner.cluster, settings, 0), CallExchange()
    outcome = Supervisor(plan, options, exchange.on_report, output).run()
    return exchange.results_of(range(ranks), outcome)
