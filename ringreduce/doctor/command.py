"""`ringreduce doctor` examines the job that it is in, or starts one here."""

import argparse
import sys
from collections.abc import Sequence

from ringreduce.core.process.environment import was_launched
from ringreduce.doctor.examination import Examination
from ringreduce.doctor.facts import HostFacts, own_facts
from ringreduce.doctor.findings import Fault, Finding
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.own_command import run_on_this_host
from ringreduce.launch.request.flags import positive_integer

_FAULT_FOUND = 3


def add_parser(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Examine this host or, as in `ringrun -H a:2,b:2 ringreduce doctor`, a cluster. The status "
        "is 0 only if there is no fault."
    )
    parser.add_argument(
        "--timeout",
        type=positive_integer,
        default=20,
        metavar="SECONDS",
        help="for each transfer (default: 20); the start and the allreduces get 3 times that",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    facts = own_facts()
    if not was_launched():
        return _start_job(facts, argv)
    try:
        findings = Examination(facts, arguments.timeout).run()
    except Fault as fault:
        print(fault, file=sys.stderr)
        return _FAULT_FOUND
    return 0 if findings is None else _conclude(findings)


def _start_job(facts: HostFacts, argv: Sequence[str]) -> int:
    outcome = run_on_this_host(argv, max(2, len(facts.gpus)), tags=False)
    if outcome.status not in (0, _FAULT_FOUND):
        raise LaunchError(outcome.explanation)
    return outcome.status


def _conclude(findings: Sequence[Finding]) -> int:
    """Print the faults last, where people look, and return the exit status."""
    for finding in sorted(findings, key=lambda each: each.is_fault):
        print(finding, file=sys.stderr if finding.is_fault else sys.stdout, flush=True)
    if any(finding.is_fault for finding in findings):
        return _FAULT_FOUND
    print("no fault found")
    return 0
