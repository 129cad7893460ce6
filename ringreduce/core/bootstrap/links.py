"""Links some ranks: by shared memory where they can have it, and else by the network."""

from contextlib import closing

from ringreduce._native import SharedMemory, Transport
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.bootstrap.shared_memory import memory_for_links, readable_pids
from ringreduce.core.roster import Roster

SHARED_MEMORY = "shared memory"


def link(rendezvous: Rendezvous, roster: Roster, use_shared_memory: bool) -> tuple[Transport, str]:
    """Collective. Returns the links, and what they run over."""
    if roster.size == 1:
        return Transport.over_shared_memory(SharedMemory(-1, 1), 0, []), "none"
    memory = None
    if use_shared_memory and len(neighbours := roster.on_own_host()) > 1:
        # Each host finds out for itself whether it has any.
        with closing(rendezvous.subgroup(neighbours)) as host:
            memory = memory_for_links(host, roster.subset(neighbours))
    if memory and not roster.spans_hosts:
        pids = readable_pids(rendezvous)
        return Transport.over_shared_memory(memory, roster.rank, pids), SHARED_MEMORY
    network = rendezvous.NETWORK
    return rendezvous.connect(
        roster, memory
    ), f"{SHARED_MEMORY} and {network}" if memory else network
