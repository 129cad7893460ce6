"""This rank's place in the job."""

from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import global_process_set, group_of


def world() -> Group:
    return group_of(global_process_set)


def is_initialized() -> bool:
    """Has `init` been called, with no `shutdown` since?"""
    return global_process_set._group is not None


def rank() -> int:
    """This process's number in the job, from 0 to `size() - 1`."""
    return world().roster.rank


def size() -> int:
    """The number of ranks in the job."""
    return world().roster.size


def local_rank() -> int:
    """This process's number among the ranks on its host."""
    return world().roster.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return world().roster.local_size


def cross_rank() -> int:
    """This host's number among the hosts that have a rank with this `local_rank()`."""
    return world().roster.cross_rank


def cross_size() -> int:
    """The number of hosts that have a rank with this `local_rank()`."""
    return world().roster.cross_size
