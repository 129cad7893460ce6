"""Allreduce and reducescatter, in all their forms.

Those with `_async` return a handle for `poll` and `synchronize`. Until the operation has ended,
leave its tensors alone.
"""

from typing import Any, Protocol

from ringreduce._native import Ticket
from ringreduce.core.collectives.submit import (
    ASYNC,
    GROUPED,
    IN_PLACE,
    submit,
    submit_examined,
    with_shortcut,
)
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.process_sets import ProcessSet, global_process_set, group_of
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.core.tensors.compression import Compression, Compressor
from ringreduce.core.tensors.staging import ONE, Arithmetic
from ringreduce.core.terms import NO_TERMS

_NONE = Compression.none
_ALLREDUCE = """Combine `tensor` over all ranks, element by element, and return the result.

An array gives a new array, and a scalar gives a scalar. Floats take `Average`, `Sum`, `Min`, `Max`,
`Product` and `Adasum`. Integers take all but the last: their sums wrap around, and their average is
float64, and so has no form in place. Complex numbers take the first two, and bools `Min` and `Max`.
A NaN on any rank gives NaN.

`Adasum` combines two tensors as `(1 - a.b / 2a.a) a + (1 - a.b / 2b.b) b`, with the dot products in
float64, so orthogonal ones add and equal ones average. Ranks pair up in a tree, in which one with
no partner moves up as it is. GPU tensors go through host memory for it.

The two factors multiply each input, and the result. Integers then give float64, and 16-bit floats
travel as float32. On the CPU, factors and compression cost a temporary copy, except for a large
float32 tensor between hosts.

On the CPU every rank gets the same bits. So does every run with the same inputs, ranks, hosts and
link, whatever the timing, the grouping or the processor. `Average` divides the sum, which can
overflow from float32 up, as in `numpy.mean`. 16-bit floats are computed in float32, and their
average never overflows. They are rounded once within a host, and at each hop over a network.
"""


class _Reduction(Protocol):
    def __call__(
        self,
        tensor: Any,
        /,
        *,
        op: ReduceOp = Average,
        name: str | None = None,
        compression: Compressor = _NONE,
        prescale_factor: float = ONE,
        postscale_factor: float = ONE,
        process_set: ProcessSet = global_process_set,
    ) -> Any: ...


def _form(kind: Kind, mode: int, doc: str) -> _Reduction:
    """Each form is a whole function, not a wrapper around a shared one: every Python call on the
    way to the engine adds a tenth to the time of a small array."""
    blocking = not mode & ASYNC

    def call(
        tensor: Any,
        /,
        *,
        op: ReduceOp = Average,
        name: str | None = None,
        compression: Compressor = _NONE,
        prescale_factor: float = ONE,
        postscale_factor: float = ONE,
        process_set: ProcessSet = global_process_set,
    ) -> Any:
        group = getattr(process_set, "_group", None) or group_of(process_set)
        if compression is _NONE and prescale_factor is ONE and postscale_factor is ONE:
            outcome = group.engine.submit(kind, tensor, mode, name, op, (), group)
            if outcome is None:
                return submit_examined(group, kind, tensor, mode, name, op, NO_TERMS)
            return group.finish(outcome) if blocking and type(outcome) is Ticket else outcome
        arithmetic = Arithmetic(op, compression, prescale_factor, postscale_factor)
        return submit(group, kind, tensor, mode, name, arithmetic)

    prefix = "grouped_" if mode & GROUPED else ""
    suffix = ("" if blocking else "_async") + ("_" if mode & IN_PLACE else "")
    call.__name__ = call.__qualname__ = f"{prefix}{kind.name.lower()}{suffix}"
    call.__doc__ = doc
    return call if mode & (ASYNC | GROUPED) else with_shortcut(kind, mode)(call)


allreduce = _form(Kind.ALLREDUCE, 0, _ALLREDUCE)
allreduce_ = _form(Kind.ALLREDUCE, IN_PLACE, "Like `allreduce`, but into `tensor`; return that.")
allreduce_async = _form(Kind.ALLREDUCE, ASYNC, "Start an `allreduce`.")
allreduce_async_ = _form(Kind.ALLREDUCE, ASYNC | IN_PLACE, "Start an `allreduce_`.")

grouped_allreduce = _form(Kind.ALLREDUCE, GROUPED, "An `allreduce` of each in a list, fused.")
grouped_allreduce_ = _form(Kind.ALLREDUCE, GROUPED | IN_PLACE, "An `allreduce_` of each, fused.")
grouped_allreduce_async = _form(Kind.ALLREDUCE, GROUPED | ASYNC, "Start a `grouped_allreduce`.")
grouped_allreduce_async_ = _form(
    Kind.ALLREDUCE, GROUPED | ASYNC | IN_PLACE, "Start a `grouped_allreduce_`."
)

reducescatter = _form(
    Kind.REDUCESCATTER,
    0,
    "Combine `tensor` over all ranks, and return this rank's share of the rows.\n\n"
    "If they do not divide evenly, the first ranks get one more.",
)
reducescatter_async = _form(Kind.REDUCESCATTER, ASYNC, "Start a `reducescatter`.")
grouped_reducescatter = _form(Kind.REDUCESCATTER, GROUPED, "A `reducescatter` of each, fused.")
grouped_reducescatter_async = _form(
    Kind.REDUCESCATTER, GROUPED | ASYNC, "Start a `grouped_reducescatter`."
)
