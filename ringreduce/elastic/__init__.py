"""Training that carries on when workers are lost or added. Only these names are public.

Rank 0's state is copied to all at the start, and after the reset callbacks of each new job. A
commit between a backward pass and its update does nothing. On a GPU, results are known to be right
only once a commit has returned. Before the elastic function, a new worker's `rank()` and `size()`
give the place that it expects. Process sets from before it keep those of their ranks that the new
job has, and a timeline shows only the latest job.

A worker that is killed, calls `os._exit` or exits with 0 during training is lost. So is one that
hangs until `RINGREDUCE_TIMEOUT`, and a new one that fails before it has joined. If communication
fails although no worker is lost, all go back to the last commit, and the third time with no commit
between, the job ends. It also ends if ranks stall in different calls. Once the function has
returned on all ranks, nothing is recovered.

`ringrun` runs the discovery script once a second. If it fails, prints nonsense or takes longer than
`--start-timeout`, the last good list stays; on its first run that is an error. Workers whose slots
are no longer listed leave at a commit. Without a cooldown, a lost slot is used again only after it
has been off the list. In a config file the flags go under `elastic:`, as `min_np`, `max_np`,
`host_discovery_script`, `slots_per_host`, `timeout`, `reset_limit` and `blacklist_cooldown_range`,
while `max_restarts` stands at the top.
"""

from ringreduce.core.errors import HostsUpdatedInterrupt
from ringreduce.elastic.loop import run
from ringreduce.elastic.objects import ObjectState
from ringreduce.elastic.sampler import ElasticSampler
from ringreduce.elastic.state import State

__all__ = ["ElasticSampler", "HostsUpdatedInterrupt", "ObjectState", "State", "run"]
