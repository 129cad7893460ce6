"""What the hosts' facts say is wrong, and what to do about it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ringreduce import _native
from ringreduce.doctor.facts import NONE, HostFacts
from ringreduce.launch.request.hosts import some

_GET_CUPY = 'Run `pip install ".[cuda13]"` in the ringreduce source, or ".[cuda12]" for CUDA 12.'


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
    return [*_differences(hosts), *_shortages(hosts)]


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
    for error in dict.fromkeys(facts.cupy_error for facts in hosts if facts.cupy_error):
        where = some([facts.host for facts in hosts if facts.cupy_error == error])
        yield Finding(f"CuPy does not work on {where} ({error})", _GET_CUPY)
    any_gpu = any(facts.gpus for facts in hosts)
    without_cupy = on(
        lambda f: f.cupy == NONE and not f.cupy_error and (any_gpu or f.driver != NONE)
    )
    if without_cupy:
        yield Finding(f"GPUs need CuPy, which is missing on {without_cupy}", _GET_CUPY, any_gpu)
    if where := on(lambda f: f.cupy != NONE and not f.gpus and (any_gpu or f.driver != NONE)):
        fix = "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver suits CuPy's CUDA."
        yield Finding(f"CuPy finds no GPU on {where}", fix)
    if where := on(lambda facts: facts.gpus and facts.nccl == NONE):
        fix = "Run `pip install nvidia-nccl-cu13` there, or nvidia-nccl-cu12 for CUDA 12."
        yield Finding(f"NCCL is missing on {where}", fix)
    if where := on(lambda facts: facts.ranks > facts.cores):
        problem = f"there are more ranks than usable cores on {where}"
        yield Finding(problem, "Start fewer, or do not pin them to cores.", is_fault=False)
