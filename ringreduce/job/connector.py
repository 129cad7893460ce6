"""Makes the groups of one job."""

from collections.abc import Sequence
from dataclasses import replace

from ringreduce._native import Engine, Timeline
from ringreduce.core.bootstrap.links import link
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.bootstrap.survey import take_survey
from ringreduce.core.groups.group import Failure, Group
from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings
from ringreduce.gpu.gateway import GpuGateway

_NO_SET = -1
_FIRST_PRIVATE_ID = 1 << 30  # No process set gets so far.


class Connector:
    def __init__(self, rendezvous: Rendezvous, settings: Settings) -> None:
        """Every rank of the job must make one at the same time."""
        self.settings = settings
        self.failure = Failure()
        self.timeline = Timeline()
        self.gpu = GpuGateway(self.timeline, lambda group: self.twin_of(group, warns=False))
        self._rendezvous, self._next_private_id = rendezvous, _FIRST_PRIVATE_ID
        self._survey = take_survey(rendezvous, settings)

    def group_of(self, members: Sequence[int], set_id: int | None) -> Group:
        """Only the members call this. With no id, they agree on one that none of them has used."""
        rendezvous, roster = self._rendezvous.subgroup(members), self._survey.roster.subset(members)
        if set_id is None:
            set_id = max(rendezvous.share(self._next_private_id))
            self._next_private_id = set_id + 1
        self.gpu.groups[set_id] = self._connect(rendezvous, roster, self.timeline, set_id)
        return self.gpu.groups[set_id]

    def twin_of(self, group: Group, warns: bool) -> Group:
        """Make a *twin*, a hidden second group of the same ranks. All of them must call this."""
        rendezvous = group.rendezvous.subgroup(range(group.roster.size))
        twin = self._connect(rendezvous, group.roster, Timeline(), _NO_SET)
        return twin if warns else replace(twin, settings=replace(twin.settings, stall_warning=0))

    def _connect(
        self, rendezvous: Rendezvous, roster: Roster, timeline: Timeline, set_id: int
    ) -> Group:
        transport, name = link(rendezvous, roster, self._survey.use_shared_memory)
        engine = Engine(transport, self._survey.crowded, timeline, self.gpu.sequencer, set_id)
        return Group(
            engine, rendezvous, roster, self.settings, name, self.gpu, self.failure, set_id
        )
