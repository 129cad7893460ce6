"""Lets a `ringreduce` command that was started alone run itself as a job."""

import os
import sys
from collections.abc import Sequence

from ringreduce.launch.hosts import Host
from ringreduce.launch.options import Options
from ringreduce.launch.own_module import as_main
from ringreduce.launch.plan import plan_job
from ringreduce.launch.supervisor import Outcome, Supervisor


def run_on_this_host(argv: Sequence[str], ranks: int, tags: bool = True) -> Outcome:
    # Naming the host keeps the job here even inside a Slurm allocation.
    options = Options(hosts=[Host("localhost", ranks)], tags=tags)
    plan = plan_job(options, [sys.executable, *as_main("ringreduce"), *argv], os.environ)
    return Supervisor(plan, options).run()
