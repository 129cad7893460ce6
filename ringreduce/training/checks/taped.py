"""Keeps gradients that a distributed tape has combined from being counted a second time."""

from collections.abc import Collection
from typing import Any

from ringreduce.core.collectives.objects import gather_from_active
from ringreduce.core.groups.group import Group
from ringreduce.core.ops import Average, ReduceOp
from ringreduce.training.gradients.checksums import checksums
from ringreduce.training.gradients.rows import Gradient, Rows
from ringreduce.training.gradients.window import scaled


class TapedPass:
    """Making one is collective: ranks compare checksums to see which gradients are still equal."""

    def __init__(
        self, group: Group, grads: dict[Any, Gradient], taped: Collection[Any], name: str | None
    ) -> None:
        own = {str(key): _checksum(grad) if key in taped else None for key, grad in grads.items()}
        everyone = list(gather_from_active(group, own, "averaged gradients", name).values())
        self._grads, self._size, self._active = grads, group.roster.size, len(everyone)
        self.combined = {
            key for key in taped if all(each.get(str(key)) == own[str(key)] for each in everyone)
        }
        self._is_whole = all(len(each) == len(self.combined) for each in everyone)

    def contribution(self, op: ReduceOp, is_whole_update: bool) -> tuple[dict[Any, Gradient], bool]:
        """Return this rank's gradients, and whether they need no reduction.

        One that the tape has combined is scaled to this rank's share, so a reduction restores it.
        """
        share = (self._size if op is Average else 1) / self._active
        if share == 1 or (self._is_whole and is_whole_update):
            return self._grads, self._is_whole
        return self._grads | {key: scaled(self._grads[key], share) for key in self.combined}, False


def _checksum(grad: Gradient) -> list[int]:
    return checksums([grad.indices, grad.values] if isinstance(grad, Rows) else [grad])
