"""Combines the ranks' gradients into what one process would get. Every front end uses this."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ringreduce.core.collectives.handles import synchronize
from ringreduce.core.collectives.submit import (
    ASYNC,
    GROUPED,
    IN_PLACE,
    JOINABLE,
    submit,
    submit_by_device,
)
from ringreduce.core.groups.calls import Kind
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Average, Sum
from ringreduce.core.tensors.arrays import Array, working_dtype
from ringreduce.core.tensors.staging import Arithmetic
from ringreduce.core.terms import Terms
from ringreduce.training.gradients.rows import Gradient, Rows, dense
from ringreduce.training.gradients.same_data import same_data
from ringreduce.training.gradients.window import scaled


class Averaging:
    """One reduction. Its methods are collective, and their results are equal on all ranks.

    Args:
        share: this rank's part of all samples, from 0 to 1. It is None on every rank if the ranks
            count equally, which then costs no multiplication and no rounding.
    """

    def __init__(self, group: Group, how: Arithmetic, share: float | None) -> None:
        self._group, self._share = group, share
        # A sum with weights that add up to 1 cannot overflow where the gradients themselves do not.
        self._how = how if share is None else replace(how, op=Sum)

    def of_dense(
        self, grads: Sequence[Gradient | None], like: Sequence[Array], widen: bool, name: str | None
    ) -> list[Array]:
        """Return new arrays. None counts as zeros. `widen` sends 16-bit floats in 32 bits."""
        widen |= self._share is not None

        def whole(grad: Gradient | None, param: Array) -> Array:
            dtype = working_dtype(param.dtype) if widen else param.dtype
            if grad is None or self._share == 0:
                return np.zeros_like(param, dtype, order="C")
            if self._share is None:
                return dense(grad.astype(dtype, copy=False))
            return dense(scaled(grad, self._share))

        with self._group.refusing(Kind.ALLREDUCE, name), np.errstate(all="ignore"):
            sent = list(map(whole, grads, like))
        same_data.see(self._group, sent)
        how = self._how.simplest
        return submit_by_device(self._group, Kind.ALLREDUCE, sent, 0, how, Terms("gradients"), name)

    def start_in_place(self, grads: list[Array], name: str, wait: bool) -> Callable[[], None]:
        """Start reducing arrays on one device. Call the returned function to complete that."""
        same_data.see(self._group, grads)
        sent = grads if self._share is None else list(map(self._weighted, grads))
        mode = GROUPED | IN_PLACE | ASYNC * (not wait)
        outcome = submit(self._group, Kind.ALLREDUCE, sent, mode, name, self._how.simplest)

        def finish() -> None:
            if not wait:
                synchronize(outcome)
            for grad, result in () if sent is grads else zip(grads, sent, strict=True):
                if result is not grad:
                    grad[...] = result.astype(grad.dtype)

        return finish

    def _weighted(self, grad: Array) -> Array:
        """Multiply by this rank's share, in place unless the gradient has only 16 bits."""
        wide = grad.astype(working_dtype(grad.dtype), copy=False)
        if self._share:
            wide *= self._share
        else:  # The mean over an empty batch is usually NaN.
            wide[...] = 0
        return wide

    def of_sparse(self, grads: Sequence[Rows], name: str | None) -> list[Rows]:
        """Returns all ranks' rows, each times its weight, in at least 32 bits."""
        divisor = self._group.roster.size if self._how.op is Average else 1
        weight = 1 / divisor if self._share is None else self._share
        sent: list[Array] = []
        with self._group.refusing(Kind.ALLGATHER, name), np.errstate(all="ignore"):
            for grad in grads:
                rows = Rows.of(scaled(grad if weight else grad.emptied(), weight))
                sent += [rows.indices, rows.values]
        terms = Terms("gradients")
        gathered = submit_by_device(self._group, Kind.ALLGATHER, sent, JOINABLE, None, terms, name)
        parts = iter(gathered)
        return [Rows(next(parts), next(parts), grad.shape) for grad in grads]
