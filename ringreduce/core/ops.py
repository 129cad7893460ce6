"""The reduction operators."""

import enum


class ReduceOp(enum.IntEnum):
    """Numbered as in Horovod, and as in csrc/kernels/types.h."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5

    def __repr__(self) -> str:
        return f"ringreduce.{self.name}"


Average = ReduceOp.Average
Sum = ReduceOp.Sum
Adasum = ReduceOp.Adasum
Min = ReduceOp.Min
Max = ReduceOp.Max
Product = ReduceOp.Product


def checked_op(op: object) -> ReduceOp:
    if isinstance(op, int) and not isinstance(op, bool) and op in list(ReduceOp):
        return ReduceOp(op)
    raise ValueError(f"op must be one of {', '.join(map(repr, ReduceOp))}, not {op!r}")
