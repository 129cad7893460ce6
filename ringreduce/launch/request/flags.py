"""ringrun's command line, which is horovodrun's and a little more."""

import argparse
import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ringreduce._version import __version__
from ringreduce.core.settings import seconds
from ringreduce.launch.request import tunables
from ringreduce.launch.request.hosts import given_hosts
from ringreduce.launch.request.options import (
    LaunchOptions,
    elastic_options,
    exported_variables,
    split_interfaces,
    split_mpi_args,
)
from ringreduce.launch.request.tunables import (
    CONTROLLER,
    ELASTIC,
    LOG_TIMESTAMP,
    MAX_RESTARTS,
    TUNABLES,
    Tunable,
)

_OTHER_NAMES = {"min-np": ["--min-num-proc"], "max-np": ["--max-num-proc"]}
_VALUE_NAMES = {"discovery_script": "FILE", "timeout": "SECONDS", "silence": "SECONDS"}
_DISABLE_CACHE = Tunable("disable-cache", "", tunables.switch)


class CommandLine(NamedTuple):
    options: LaunchOptions
    command: list[str]
    without_effect: list[str]
    check_build: bool
    dry_run: bool
    max_restarts: int


class _Refuse(argparse.Action):
    def __call__(self, *arguments: object, **_: object) -> NoReturn:
        raise ValueError(
            "--jsrun cannot be used: ringrun cannot use jsrun. Start the script with jsrun itself."
        )


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def argument_type(parse: Callable[[str], object]) -> Callable[[str], object]:
    def checked(text: str) -> object:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return checked


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ringrun",
        usage="ringrun [-np N] [-H a:2,b:2] [option ...] command [argument ...]",
        description="Run a command as the ranks of a job, on this host or several.",
        epilog="horovodrun's other flags, except --jsrun, are accepted and have no effect. "
        "Example: ringrun -np 8 -H a:4,b:4 python train.py",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help="what each rank runs")
    add("-v", "--version", action="version", version=__version__)
    add("-cb", "--check-build", action="store_true", help="show what is installed, and exit")
    add("--dry-run", action="store_true", help="show what would be started, and contact no host")
    add("--verbose", action="store_true", help="show that too, and all of mpiexec's messages")
    add("--as-horovod", action="store_true", help="make `import horovod` load ringreduce")
    add(
        "-x",
        action="append",
        default=[],
        metavar="VAR[=VALUE]",
        help="set a variable for all ranks",
    )
    add("--config-file", metavar="FILE", help="settings in horovodrun's YAML; flags win")

    group = parser.add_argument_group("ranks and hosts")
    add, add_one = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add(
        "-np",
        "--num-proc",
        type=positive_integer,
        metavar="N",
        help="how many ranks to start (default: one for each slot of the hosts)",
    )
    add_one(
        "-H",
        "--hosts",
        metavar="a:2,b:2",
        help="hosts and their slots (default: Slurm's, or this host)",
    )
    add_one("-hostfile", "--hostfile", metavar="FILE", help="lines such as `a slots=2`")
    add("-p", "--ssh-port", type=positive_integer, metavar="PORT", help="for ssh to the hosts")
    add("-i", "--ssh-identity-file", metavar="FILE", help="the key for that ssh")
    add(
        "--network-interface",
        "--network-interfaces",
        action="append",
        default=[],
        metavar="LIST",
        help="names or subnets (default: a subnet that the hosts share)",
    )
    add("--tcp", action="store_true", help="use TCP between hosts, even if they have InfiniBand")
    add(
        "--start-timeout",
        type=argument_type(seconds),
        metavar="SECONDS",
        help="to reach the hosts, and again to start the ranks (default: 30)",
    )
    add(
        "--grace-period",
        type=argument_type(seconds),
        default=LaunchOptions.grace_period,
        metavar="SECONDS",
        help="for the ranks to save their work after SIGTERM or Ctrl-C (default: 30)",
    )
    add("--no-mpi", action="store_true", help="start the ranks without MPI, even if there is one")
    add(
        "--mpi-args",
        "--binding-args",
        action="append",
        default=[],
        metavar="TEXT",
        help="more arguments for mpiexec",
    )

    add = parser.add_argument_group("losing and gaining workers").add_argument
    for each in ELASTIC:
        how: dict[str, Any] = {"type": argument_type(each.parse)}
        how["metavar"] = _VALUE_NAMES.get(each.option, "N")
        if each.parse is tunables.pair_of_seconds:
            how = {"type": argument_type(seconds), "nargs": 2, "metavar": ("LOW", "HIGH")}
        flags = f"--{each.flag}", *_OTHER_NAMES.get(each.flag, [])
        add(*flags, dest=each.flag, help=each.help, **how)

    add = parser.add_argument_group("output").add_argument
    add("--output-filename", metavar="FOLDER", help="also write FOLDER/rank.R/stdout and stderr")
    add("--no-tags", action="store_true", help="do not put the rank before each line")
    add(
        "-prefix-timestamp",
        "--prefix-output-with-timestamp",
        action="store_true",
        help="put the time before each line",
    )

    add = parser.add_argument_group("settings").add_argument
    for tunable in TUNABLES:
        flag, text = f"--{tunable.flag}", tunable.help or argparse.SUPPRESS
        if tunable.parse is tunables.switch:
            add(flag, action=argparse.BooleanOptionalAction, dest=tunable.flag, help=text)
        else:
            kind, word = argument_type(tunable.parse), tunable.flag.rpartition("-")[2].upper()
            add(flag, type=kind, dest=tunable.flag, metavar=word, help=text)
    for flag, tunable, value in (
        ("--gloo", CONTROLLER, True),
        ("--mpi", CONTROLLER, False),
        ("--disable-cache", _DISABLE_CACHE, True),
        ("--log-without-timestamp", LOG_TIMESTAMP, False),
    ):
        add(flag, action="store_const", const=value, dest=tunable.flag, help=argparse.SUPPRESS)
    add("--jsrun", action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    return parser


def parse_flags(argv: Sequence[str] | None, environ: Mapping[str, str]) -> CommandLine:
    parser = _parser()
    given, unknown = parser.parse_known_args(argv)
    if unknown:
        known = re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", parser.format_help())
        closest = difflib.get_close_matches(unknown[0].partition("=")[0], known, n=1)
        parser.error(
            f"unrecognized arguments: {unknown[0]}" + "".join(f". Is it {c}?" for c in closest)
        )
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command and not given.check_build:
        parser.error("give a command to run, as in: ringrun -np 2 python train.py")

    from_file = tunables.read_config_file(given.config_file) if given.config_file else {}
    settable = *TUNABLES, *ELASTIC, CONTROLLER, _DISABLE_CACHE
    flagged = {each: vars(given)[each.flag] for each in settable}
    flagged = {each: value for each, value in flagged.items() if value is not None}
    values: dict[Tunable, Any] = from_file | flagged
    max_restarts = values.pop(MAX_RESTARTS, 0)
    asked = {each.option: value for each, value in values.items() if each.option}
    elastic = elastic_options(asked, given.num_proc)
    mpi_args, exported = split_mpi_args(" ".join(given.mpi_args))
    options = LaunchOptions(
        ranks=given.num_proc,
        hosts=given_hosts(given.hosts, given.hostfile),
        ssh_port=given.ssh_port,
        ssh_identity_file=given.ssh_identity_file,
        interfaces=split_interfaces(given.network_interface),
        tcp_only=given.tcp,
        start_timeout=given.start_timeout,
        grace_period=given.grace_period,
        no_mpi=given.no_mpi,
        mpi_args=mpi_args,
        variables=exported_variables(exported + given.x, environ) | tunables.variables_for(values),
        as_horovod=given.as_horovod,
        output_folder=given.output_filename,
        tags=not given.no_tags,
        timestamps=given.prefix_output_with_timestamp,
        verbose=given.verbose,
        elastic=elastic,
    )
    # Turning off what does not exist needs no notice.
    unused = [each for each, value in values.items() if not each.variable and value is not False]
    unused = [each for each in unused if not (elastic and each.option)]
    names = [f"--{each.flag}" if each in flagged else each.key for each in unused]
    return CommandLine(options, command, names, given.check_build, given.dry_run, max_restarts)
