"""Links some ranks: by shared memory where they can have it, and else by the network."""

from contextlib import closing

from ringreduce._native import SharedMemory, Transport
from ringreduce.core.bootstrap.rendezvous import Rendezvous
from ringreduce.core.bootstrap.shared_memory import memory_for_links, readable_pids
from ringreduce.core.roster import Roster

SHARED_MEMORY = "shared memory"


def link(rendezvous: Rendezvous, roster: Roster, use_shared_memory: bool) -> tuple[Transport, str]:
    """Return the links and the name of what they run over. Every rank must call this."""
    if roster.size == 1:
        return Transport.over_shared_memory(SharedMemory(-1, 1), 0, []), "none"
    memory = None
    if use_shared_memory and len(neighbours := roster.on_own_host()) > 1:
        # Shared memory may work on one host and fail on another, so each tries by itself.
        with closing(rendezvous.subgroup(neighbours)) as host:
            memory = memory_for_links(host, roster.subset(neighbours))
    if memory and not roster.spans_hosts:
        pids = readable_pids(rendezvous)
        return Transport.over_shared_memory(memory, roster.rank, pids), SHARED_MEMORY
    name = f"{SHARED_MEMORY} and {rendezvous.NETWORK}" if memory else rendezvous.NETWORK
    return rendezvous.connect(roster, memory), name
