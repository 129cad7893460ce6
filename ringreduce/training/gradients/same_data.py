"""Tells the user, once, if all ranks seem to train on the same data.

Each rank posts a checksum of its first gradients, and the first rank compares them. A post needs no
like call elsewhere, so ranks need not agree on which gradients are the first.
"""

from ringreduce.core.groups.group import Group
from ringreduce.core.notices import logger
from ringreduce.core.tensors.arrays import Array
from ringreduce.training.gradients.checksums import checksums

_MOST_CALLS = 50


class _Check:
    def __init__(self) -> None:
        self.calls_left = _MOST_CALLS
        self._group: Group | None = None
        self._posts: dict[int, bytes] = {}

    def see(self, group: Group, grads: list[Array]) -> None:
        """Call this with a rank's own gradients, before they are reduced."""
        # A board's group has a negative id, and needs its posts for itself.
        if not self.calls_left or group.roster.size == 1 or group.set_id < 0:
            return
        self.calls_left = self.calls_left - 1 if group.settings.data_check else 0
        if self._group:
            self._compare(self._group)
        elif self.calls_left and any(grad.any() for grad in grads):
            self._group = group
            group.engine.post(b"%d" % hash(tuple(checksums(grads))))

    def _compare(self, group: Group) -> None:
        while group.roster.rank == 0 and (posts := group.engine.listen(0)):
            self._posts |= posts
        if group.roster.rank > 0 or len(set(self._posts.values())) > 1:
            self.calls_left = 0
        elif len(self._posts) == group.roster.size:
            self.calls_left = 0
            logger.warning(
                "the first gradients of all %d ranks are equal to the last bit, so they probably "
                "read the same data. Give each its own share, with ringreduce.shard or a "
                "DistributedSampler. If you mean it, set RINGREDUCE_DATA_CHECK=off.",
                group.roster.size,
            )


same_data = _Check()
