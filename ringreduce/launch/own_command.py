"""Lets a `ringreduce` command that was started alone run itself as a job."""

import os
import sys
from collections.abc import Sequence

from ringreduce.launch.own_module import as_main
from ringreduce.launch.plan import plan_job
from ringreduce.launch.request.hosts import Host
from ringreduce.launch.request.options import LaunchOptions
from ringreduce.launch.supervise.supervisor import Outcome, Supervisor


def run_on_this_host(argv: Sequence[str], ranks: int, tags: bool = True) -> Outcome:
    # Naming the host keeps the job here even inside a Slurm allocation.
    options = LaunchOptions(hosts=[Host("localhost", ranks)], tags=tags)
    plan = plan_job(options, [sys.executable, *as_main("ringreduce"), *argv], os.environ)
    return Supervisor(plan, options).run()
