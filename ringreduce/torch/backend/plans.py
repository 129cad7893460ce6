"""Turns each of torch.distributed's collectives into one call of the engine. Nothing here waits."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ringreduce.core.groups.calls import Kind
from ringreduce.core.ops import Average, Max, Min, Product, Sum
from ringreduce.core.roster import Roster

_OPS = {"SUM": Sum, "AVG": Average, "PRODUCT": Product, "MIN": Min, "MAX": Max}
_OPS_ON_BOOL = {"SUM": Max, "MAX": Max, "BOR": Max, "PRODUCT": Min, "MIN": Min, "BAND": Min}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
# Asking an op for its name takes microseconds.
_NAMES = {op: name for name, op in ReduceOp.RedOpType.__members__.items()}


class Plan(NamedTuple):
    kind: Kind
    inputs: list[Tensor]
    outputs: list[Tensor]  # These are the caller's tensors, which the Work's future holds.
    argument: Any = None
    # For each input, its result goes to one tensor, or to one for each rank. With None, a result of
    # the input's shape replaces it, and any other is new.
    places: list[list[Tensor]] | None = None
    purpose: str = ""
    then: Callable[[list[Tensor]], object] | None = None  # This gets any new results.


def allreduce(roster: Roster, tensors: list[Tensor], op: Any) -> Plan:
    if tensors and tensors[0].is_sparse:
        return _sparse_allreduce(roster, tensors, op)
    return _reduction(roster, Kind.ALLREDUCE, tensors, tensors, op)


def reduce(roster: Roster, tensor: Tensor, op: Any, root: int) -> Plan:
    plan = allreduce(roster, [tensor if roster.rank == root else tensor.clone()], op)
    purpose = f"reduce to rank {roster.job_ranks[root]} {plan.purpose}".strip()
    return plan._replace(outputs=[tensor], purpose=purpose)


def broadcast(roster: Roster, tensors: list[Tensor], root: int) -> Plan:
    return Plan(Kind.BROADCAST, tensors, tensors, roster.job_ranks[root])


def allgather(roster: Roster, outputs: list[Tensor], inputs: list[Tensor]) -> Plan:
    """Each input becomes one row, so that the ranks compare its whole shape."""
    for output, each in zip(outputs, inputs, strict=True):
        _check("the output", output, each.dtype, roster.size * each.numel())
    places = [[output] for output in outputs]
    return Plan(
        Kind.ALLGATHER, [each[None] for each in inputs], outputs, None, places, "all_gather"
    )


def allgather_lists(roster: Roster, lists: list[list[Tensor]], inputs: list[Tensor]) -> Plan:
    rows, purpose = [], "all_gather"
    for outputs, each in zip(lists, inputs, strict=True):
        _check_list("the output list", outputs, roster.size, each.dtype)
        _check("this rank's output", outputs[roster.rank], each.dtype, each.numel())
        sizes = [output.numel() for output in outputs]
        is_even = len(set(sizes)) == 1
        rows.append(each[None] if is_even else each.reshape(-1))
        purpose += "" if is_even else f" of {sizes} elements"
    everything = [output for outputs in lists for output in outputs]
    return Plan(Kind.ALLGATHER, rows, everything, None, lists, purpose)


def reduce_scatter(roster: Roster, outputs: list[Tensor], inputs: list[Tensor], op: Any) -> Plan:
    rows = []
    for output, each in zip(outputs, inputs, strict=True):
        _check("the input", each, output.dtype, roster.size * output.numel())
        rows.append(each.reshape(roster.size, *output.shape))
    return _reduction(roster, Kind.REDUCESCATTER, rows, outputs, op)


def reduce_scatter_list(roster: Roster, output: Tensor, parts: list[Tensor], op: Any) -> Plan:
    _check_list("the input list", parts, roster.size, output.dtype)
    _check("this rank's input", parts[roster.rank], output.dtype, output.numel())
    if len({part.numel() for part in parts}) == 1:
        return reduce_scatter(roster, [output], [_joined(parts)], op)
    copies = [part.clone() for part in parts]
    plan = allreduce(roster, copies, op)

    def keep_own(results: list[Tensor]) -> None:
        if plan.then:
            plan.then(results)
        output.copy_(copies[roster.rank].reshape(output.shape))

    return plan._replace(outputs=[output], purpose=f"reduce_scatter {plan.purpose}", then=keep_own)


def gather(roster: Roster, outputs: list[Tensor], tensor: Tensor, root: int) -> Plan:
    if roster.rank == root:
        _check_list("the gather list", outputs, roster.size, tensor.dtype, tensor.numel())
    splits = [int(rank == root) for rank in range(roster.size)]
    places, purpose = [outputs or [tensor.new_empty(0)]], f"gather to rank {roster.job_ranks[root]}"
    return Plan(Kind.ALLTOALL, [tensor[None]], outputs, splits, places, purpose)


def scatter(roster: Roster, output: Tensor, parts: list[Tensor], root: int) -> Plan:
    if roster.rank == root:
        _check_list("the scatter list", parts, roster.size, output.dtype, output.numel())
    rows = (_joined(parts) if parts else output.new_empty(0)).view(len(parts), *output.shape)
    splits, purpose = (
        [int(bool(parts))] * roster.size,
        f"scatter from rank {roster.job_ranks[root]}",
    )
    return Plan(Kind.ALLTOALL, [rows], [output], splits, [[output]], purpose)


def alltoall(
    roster: Roster, output: Tensor, tensor: Tensor, expected: list[int], given: list[int]
) -> Plan:
    """The engine compares what each rank gives with what the other expects, in elements."""
    _check("the output", output, tensor.dtype, output.numel())
    splits = _elements("input", tensor, given, roster.size)
    splits += _elements("output", output, expected, roster.size)
    return Plan(Kind.ALLTOALL, [tensor.reshape(-1)], [output], splits, [[output]], "all_to_all")


def alltoall_lists(roster: Roster, outputs: list[Tensor], parts: list[Tensor]) -> Plan:
    _check_list("the input list", parts, roster.size, parts[0].dtype)
    _check_list("the output list", outputs, roster.size, parts[0].dtype)
    splits = [each.numel() for each in (*parts, *outputs)]
    return Plan(Kind.ALLTOALL, [_joined(parts)], outputs, splits, [outputs], "all_to_all")


def _reduction(
    roster: Roster, kind: Kind, inputs: list[Tensor], outputs: list[Tensor], op: Any
) -> Plan:
    name, dtype = _NAMES[op.op], inputs[0].dtype if inputs else torch.float32
    places = None if kind is Kind.ALLREDUCE else [[output] for output in outputs]
    if (
        len(inputs) > 1
        and len({(each.dtype.is_floating_point, each.dtype is torch.bool) for each in inputs}) > 1
    ):
        raise TypeError("the tensors of one call must be all floats, all integers or all bool")
    if dtype is torch.bool and name in _OPS_ON_BOOL:
        return Plan(kind, inputs, outputs, _OPS_ON_BOOL[name], places, name)
    if name in _BITWISE and not dtype.is_floating_point:
        return _bitwise(roster, kind, inputs, outputs, name)
    if name == "AVG" and not dtype.is_floating_point and dtype is not torch.bool:

        def divide(_: object) -> None:
            for output in outputs:
                output.div_(roster.size, rounding_mode="trunc")

        return Plan(kind, inputs, outputs, Sum, places, name, divide)
    if name == "PREMUL_SUM" and dtype.is_floating_point:
        factor = op.__getstate__()[1]
        scaled = [each.detach() * factor for each in inputs]

        def copy_back(_: object) -> None:
            for output, result in zip(outputs, scaled, strict=True):
                output.copy_(result)

        return Plan(kind, scaled, outputs, Sum, places, name, None if places else copy_back)
    if name not in _OPS or dtype is torch.bool:
        raise TypeError(f"ReduceOp.{name} does not take {dtype}. Convert the tensor first.")
    return Plan(kind, inputs, outputs, _OPS[name], places)


def _bitwise(
    roster: Roster, kind: Kind, inputs: list[Tensor], outputs: list[Tensor], name: str
) -> Plan:
    """The engine has no such ops, so every rank gathers all inputs and combines them."""

    def combine(results: list[Tensor]) -> None:
        for output, rows in zip(outputs, results, strict=True):
            own = rows if kind is Kind.ALLREDUCE else rows[:, roster.rank]
            output.copy_(functools.reduce(_BITWISE[name], own))

    rows, purpose = [each[None] for each in inputs], f"{kind.name.lower()} with {name}"
    return Plan(Kind.ALLGATHER, rows, outputs, None, None, purpose, combine)


def _sparse_allreduce(roster: Roster, tensors: list[Tensor], op: Any) -> Plan:
    if (name := _NAMES[op.op]) not in ("SUM", "AVG"):
        raise TypeError(f"a sparse tensor takes only SUM and AVG, not {name}. Use its to_dense().")
    (tensor,) = tensors
    own = tensor.detach().coalesce()

    def add_up(results: list[Tensor]) -> None:
        indices, values = results
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)
        tensor.copy_(total.coalesce() if name == "SUM" else total.coalesce() / roster.size)

    parts, purpose = [own.indices().t(), own.values()], f"{name} of sparse {tuple(own.shape)}"
    return Plan(Kind.ALLGATHER, parts, [tensor], None, None, purpose, add_up)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _elements(what: str, tensor: Tensor, rows: Sequence[int], size: int) -> list[int]:
    length = len(tensor) if tensor.ndim else 1
    rows = rows or [length // size] * size
    if len(rows) != size or sum(rows) != length or min(rows) < 0:
        raise ValueError(
            f"the {what} has {length} rows, which {size} ranks cannot split into {list(rows)}"
        )
    return [int(count) * math.prod(tensor.shape[1:]) for count in rows]


def _check(what: str, tensor: Tensor, dtype: torch.dtype, elements: int) -> None:
    if tensor.dtype is not dtype or tensor.numel() != elements:
        raise ValueError(
            f"{what} is {tensor.dtype} {tuple(tensor.shape)}, but must be {dtype} with {elements} "
            "elements"
        )


def _check_list(
    what: str, tensors: list[Tensor], size: int, dtype: torch.dtype, elements: int | None = None
) -> None:
    if len(tensors) != size:
        raise ValueError(
            f"{what} has {len(tensors)} tensors, but needs one for each of {size} ranks"
        )
    for index, each in enumerate(tensors):
        _check(
            f"tensor {index} of {what}", each, dtype, each.numel() if elements is None else elements
        )
