"""This rank's place in the job."""

from ringreduce.core.groups.group import Group
from ringreduce.core.groups.process_sets import global_process_set, group_of
from ringreduce.core.roster import Roster


def world() -> Group:
    return group_of(global_process_set)


def place() -> Roster:
    """Return the job as the program sees it."""
    group = world()
    return group.expected or group.roster


def is_initialized() -> bool:
    """Has `init` been called, with no `shutdown` since?"""
    return global_process_set._group is not None


def rank() -> int:
    """This process's number in the job, from 0 to `size() - 1`."""
    return place().rank


def size() -> int:
    """The number of ranks in the job."""
    return place().size


def local_rank() -> int:
    """This process's number among the ranks on its host. In an elastic job it never changes."""
    return place().seat


def local_size() -> int:
    """The number of ranks on this host."""
    return place().local_size


def cross_rank() -> int:
    """This host's number among the hosts that have a rank with this `local_rank()`."""
    return place().cross_rank


def cross_size() -> int:
    """The number of hosts that have a rank with this `local_rank()`."""
    return place().cross_size
