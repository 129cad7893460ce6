"""The one path by which collectives on arrays reach the engine.

The engine takes plain arrays and answers None to anything else. Only then are the arguments
examined, and converted or refused.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ringreduce._native import Ticket, shortcut
from ringreduce.core.checks import whole_number
from ringreduce.core.groups.calls import REDUCTIONS, Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import global_process_set
from ringreduce.core.ops import Adasum, ReduceOp
from ringreduce.core.tensors.devices import beside, is_on_gpu, on_gpu_of, to_host, wait_for_stream
from ringreduce.core.tensors.staging import Arithmetic, Staged, listed
from ringreduce.core.terms import NO_TERMS, Terms

# A call's mode, as in csrc/python/bound_engine.h.
GROUPED = 1
IN_PLACE = 2
ASYNC = 4
JOINABLE = 8  # The call goes ahead without ranks that have joined, as an allreduce always does.
INTO = 64  # The arrays are a list of inputs and, for each, a list of places for its result.
_FLOAT32_AS = {None: 0, "float16": 16, "bfloat16": 32}
_Function = TypeVar("_Function", bound=Callable[..., Any])
_PLAIN = {op: Arithmetic(op) for op in ReduceOp}


def with_shortcut(kind: Kind, mode: int) -> Callable[[_Function], _Function]:
    """Let the native module make a blocking collective's plainest calls, with no Python frame."""

    def decorate(function: _Function) -> _Function:
        made = shortcut(function, global_process_set, kind, mode)
        return cast(_Function, functools.update_wrapper(made, function))

    return decorate


def submit(
    group: Group,
    kind: Kind,
    tensors: Any,
    mode: int,
    name: str | None = None,
    argument: Any = None,
    terms: Terms = NO_TERMS,
) -> Any:
    """Return the result, or a Ticket if the mode is ASYNC.

    `argument` is a reduction's op or Arithmetic, or a broadcast's root among the job's ranks.
    """
    if kind is not Kind.BROADCAST or group.roster.has_the_jobs_numbers:
        outcome = group.engine.submit(kind, tensors, mode, name, argument, terms, group)
        if outcome is not None:
            return outcome if mode & ASYNC else group.finish(outcome)
    return submit_examined(group, kind, tensors, mode, name, argument, terms)


def submit_examined(
    group: Group, kind: Kind, tensors: Any, mode: int, name: str | None, argument: Any, terms: Terms
) -> Any:
    """Do the rest of `submit`, for a call that the engine has not taken as it was."""
    with group.refusing(kind, name):
        grouped, arithmetic = bool(mode & GROUPED), None
        if kind in REDUCTIONS and type(argument) is ReduceOp:
            arithmetic = _PLAIN[argument]
        elif kind in REDUCTIONS:
            arithmetic = argument if isinstance(argument, Arithmetic) else Arithmetic(argument)
            arithmetic = arithmetic.checked()
            argument = arithmetic.op
        elif kind is Kind.BROADCAST:
            argument = place_of_root(group, argument)
        if (is_adasum := kind in REDUCTIONS and argument is Adasum) and kind is not Kind.ALLREDUCE:
            raise ValueError("Adasum needs whole tensors, so only allreduce takes it.")
        first = next(filter(is_on_gpu, listed(tensors, grouped)), None)
        if first is not None and not is_adasum:
            call = group.gpu.prepare(group, kind, tensors, first, mode, arithmetic or argument)
        else:
            staged = Staged(
                tensors,
                grouped=grouped,
                in_place=bool(mode & IN_PLACE),
                arithmetic=arithmetic,
                may_narrow=kind is Kind.ALLREDUCE and group.roster.spans_hosts and not is_adasum,
            )
            if kind is Kind.REDUCESCATTER:
                check_has_rows(kind, [array.shape for array in staged.arrays])
    if first is not None and is_adasum:
        return _through_host(group, staged, mode, name, terms)
    if first is not None:
        return call.submit(name, terms)
    outcome = group.engine.submit(
        kind,
        staged.arrays,
        mode | GROUPED | _FLOAT32_AS[staged.float32_as],
        name,
        argument,
        terms.plus(staged.terms),
        group,
    )
    return delivered(group, outcome, mode, staged.deliver)


def _through_host(group: Group, staged: Staged, mode: int, name: str | None, terms: Terms) -> Any:
    """Run an Adasum of GPU tensors, which NCCL lacks."""

    def deliver(results: list[Any]) -> Any:
        with on_gpu_of(staged.arrays):
            given = staged.deliver(list(map(beside, results, staged.arrays)))
            wait_for_stream(next(filter(is_on_gpu, staged.arrays)))
        return given

    arrays, terms = list(map(to_host, staged.arrays)), terms.plus(staged.terms)
    outcome = group.engine.submit(
        Kind.ALLREDUCE, arrays, mode | GROUPED, name, Adasum, terms, group
    )
    return delivered(group, outcome, mode, deliver)


def submit_by_device(
    group: Group,
    kind: Kind,
    tensors: list[Any],
    mode: int,
    argument: Any,
    terms: Terms,
    name: str | None = None,
) -> list[Any]:
    """Make a blocking, grouped call on tensors that may be partly on the GPU and partly not."""
    on_gpu = list(map(is_on_gpu, tensors))
    if len(set(on_gpu)) < 2:
        return list(submit(group, kind, tensors, mode | GROUPED, name, argument, terms))
    results = {}
    for place in (False, True):
        part = [tensor for tensor, own in zip(tensors, on_gpu, strict=True) if own is place]
        results[place] = iter(submit(group, kind, part, mode | GROUPED, name, argument, terms))
    return [next(results[place]) for place in on_gpu]


def delivered(group: Group, outcome: Any, mode: int, deliver: Callable[[Any], Any]) -> Any:
    """Pass the engine's result through `deliver`: now or, if ASYNC, in `synchronize`."""
    if not mode & ASYNC:
        return deliver(group.finish(outcome))
    ticket: Ticket = outcome
    before = ticket.deliver
    ticket.deliver = deliver if before is None else lambda result: deliver(before(result))
    return ticket


def check_has_rows(kind: Kind, shapes: list[tuple[int, ...]]) -> None:
    if not all(shapes):
        raise ValueError(f"{kind.name.lower()} divides the first dimension, and a scalar has none")


def signal(group: Group, kind: Kind, mode: int = 0, terms: Terms = NO_TERMS) -> Any:
    """Run a collective that has no data, such as a barrier."""
    return submit(group, kind, (), mode | GROUPED, terms=terms)


def place_of_root(group: Group, root_rank: object) -> int:
    root, ranks = whole_number(root_rank, "root_rank"), group.roster.job_ranks
    if root not in ranks:
        valid = f"0 to {ranks[-1]}" if group.roster.has_the_jobs_numbers else list(ranks)
        raise ValueError(f"invalid root rank {root}: the ranks are {valid}")
    return ranks.index(root)
