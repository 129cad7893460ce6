"""A sharded optimizer as a part of the training state."""

import copy
from collections.abc import Callable
from typing import Any

from ringreduce.core.collectives.objects import gather_objects
from ringreduce.core.collectives.submit import place_of_root
from ringreduce.core.groups.group import Group
from ringreduce.training.shards.shards import Shards, refuse_partial_load
from ringreduce.training.stateful import Part


class ShardedPart(Part):
    """A snapshot has every rank's shard, so it outlives any number of them. Reading is collective.

    Args:
        whole: the part of an optimizer whose state is whole.
        options: the part of all but the state of its parameters.
    """

    def __init__(
        self, shards: Shards, consolidate: Callable[[], Any], whole: Part, options: Part
    ) -> None:
        super().__init__(consolidate, whole.write)
        self._shards, self._whole, self._options = shards, whole, options

    def copy_of(self, state: Any, old: Any) -> Any:
        """The parameters' state has just been gathered, and only the options are still live."""
        return state | copy.deepcopy(
            {k: v for k, v in state.items() if k not in ("state", "slots")}
        )

    def sync(self, group: Group, root_rank: int) -> None:
        """Unless the root has just loaded a state, the shards are right where they are."""
        are_whole = dict(enumerate(gather_objects(group, self._shards.is_whole, "shards")))
        if not (is_whole := are_whole[place_of_root(group, root_rank)]):
            refuse_partial_load(group, are_whole)
        (self._whole if is_whole else self._options).sync(group, root_rank)

    def global_step(self) -> int | None:
        return self._whole.global_step()

    def is_accumulating(self) -> bool:
        return self._whole.is_accumulating()
