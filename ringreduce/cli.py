"""The `ringreduce` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from ringreduce._version import __version__
from ringreduce.bench import command as bench
from ringreduce.doctor import command as doctor
from ringreduce.launch.errors import LaunchError


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ringreduce", description="Tools for ringreduce.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    bench.add_parser(commands.add_parser("bench", help="measure speed and memory"))
    doctor.add_parser(commands.add_parser("doctor", help="find what is wrong with a cluster"))
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments, argv))
    except (LaunchError, ValueError) as error:
        print(f"ringreduce: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
