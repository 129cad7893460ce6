"""The `ringrun` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ringreduce._version import __version__
from ringreduce.core.settings import read_settings
from ringreduce.launch.mpiexec import LaunchError, plan_job


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="ringrun",
        usage="ringrun -np N [--as-horovod] command [argument ...]",
        description="Run a command as N ranks on this host.",
        epilog="example: ringrun -np 2 python train.py",
        allow_abbrev=False,
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    parser.add_argument(
        "-np",
        "--num-proc",
        type=positive_integer,
        required=True,
        metavar="N",
        help="ranks to start",
    )
    parser.add_argument(
        "--as-horovod", action="store_true", help="make `import horovod.torch` load ringreduce"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")
    arguments = parser.parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        parser.error("give a command to run, as in: ringrun -np 2 python train.py")

    try:
        read_settings(os.environ)  # one message here, rather than one from each rank
        plan = plan_job(arguments.num_proc, command, os.environ, arguments.as_horovod)
        # Python ignores these, and the job would inherit that.
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored, signal.SIG_DFL)
        # Becoming the launcher leaves signals, the terminal and the exit status to it.
        os.execvpe(plan.argv[0], plan.argv, plan.environ)
    except (LaunchError, OSError, ValueError) as error:
        sys.exit(f"ringrun: {error}")
