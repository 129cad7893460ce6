"""What the hosts' facts say is wrong, and what to do about it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ringreduce import _native
from ringreduce.doctor.facts import NONE, HostFacts
from ringreduce.doctor.launchers import ADVICE
from ringreduce.launch.request.hosts import some


class Finding(NamedTuple):
    problem: str
    fix: str
    is_fault: bool = True  # If not, jobs still work, though not at their best.

    def __str__(self) -> str:
        return f"{'fault' if self.is_fault else 'note'}: {self.problem}. Fix: {self.fix}"


class Fault(Exception):
    """The examination cannot go on."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(str(Finding(problem, fix)))


def examine(hosts: Sequence[HostFacts]) -> list[Finding]:
    findings = [*_differences(hosts), *_shortages(hosts), *_gpu_faults(hosts)]
    if ADVICE.is_open_to_strangers and len(hosts) > 1:
        fix = "Give all ranks the same long, random RINGREDUCE_SECRET."
        findings.append(Finding("anyone who can reach MASTER_PORT can join the job", fix, False))
    return findings


def _differences(hosts: Sequence[HostFacts]) -> Iterator[Finding]:
    with_gpus = [facts for facts in hosts if facts.gpus and facts.nccl != NONE]
    must_agree: list[tuple[str, Sequence[HostFacts], Callable[[HostFacts], str]]] = [
        ("ringreduce", hosts, lambda facts: facts.ringreduce),
        ("MPI", hosts, lambda facts: facts.mpi),
        ("Python", hosts, lambda facts: facts.python.rpartition(".")[0]),
        ("NCCL", with_gpus, lambda facts: facts.nccl),
    ]
    for what, compared, version_of in must_agree:
        by_version: dict[str, list[str]] = {}
        for facts in compared:
            by_version.setdefault(version_of(facts), []).append(facts.host)
        if len(by_version) > 1:
            found = "; ".join(f"{each} on {some(names)}" for each, names in by_version.items())
            yield Finding(f"{what} differs: {found}", f"Install the same {what} on every host.")
    for name, count in Counter(facts.host for facts in hosts).items():
        if count > 1:
            problem = f"{count} hosts are named {name}, which can confuse MPI and NCCL"
            yield Finding(problem, "Give each its own name.", is_fault=False)


def _shortages(hosts: Sequence[HostFacts]) -> Iterator[Finding]:
    def on(lacks: Callable[[HostFacts], object]) -> str:
        return some([facts.host for facts in hosts if lacks(facts)])

    if where := on(lambda facts: facts.shm_free < _native.shared_memory_bytes(max(2, facts.ranks))):
        yield Finding(f"/dev/shm is full or missing on {where}", "In Docker, raise --shm-size.")
    if where := on(lambda facts: facts.ranks > facts.cores):
        problem = f"there are more ranks than usable cores on {where}"
        yield Finding(problem, ADVICE.cores, is_fault=False)


def _gpu_faults(hosts: Sequence[HostFacts]) -> Iterator[Finding]:
    """Hosts with the same fault and the same fix share a finding."""
    any_gpu = any(facts.gpus for facts in hosts)
    where: dict[tuple[str, str, str, bool], list[str]] = {}
    for facts in hosts:
        for fault in _gpu_faults_of(facts, any_gpu):
            where.setdefault(fault, []).append(facts.host)
    for (problem, detail, fix, is_fault), names in where.items():
        yield Finding(f"{problem} on {some(names)}{detail}", fix, is_fault)


def _gpu_faults_of(facts: HostFacts, any_gpu: bool) -> Iterator[tuple[str, str, str, bool]]:
    wants_gpus = any_gpu or facts.driver != NONE
    if facts.conflict:
        yield facts.conflict[0], "", facts.conflict[1], wants_gpus
    if facts.cupy_error:
        yield "CuPy does not work", f" ({facts.cupy_error})", facts.get_cupy, True
    elif facts.cupy == NONE and wants_gpus:
        yield "GPUs need CuPy, which is missing", "", facts.get_cupy, any_gpu
    elif not facts.gpus and wants_gpus:
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver suits CuPy's CUDA."
        yield "CuPy finds no GPU", "", fix, True
    if facts.gpus and facts.nccl == NONE:
        yield "NCCL is missing", "", facts.get_nccl, True
