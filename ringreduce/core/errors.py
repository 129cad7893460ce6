"""Failures that involve other ranks. A bad local argument is a ValueError or TypeError."""


class RingReduceError(RuntimeError):
    """A collective operation, or the job itself, could not go on.

    It is a `RuntimeError`, also called `HorovodInternalError`, and the base of `MismatchError`,
    `RankLostError` and `StallError`.
    """


class MismatchError(RingReduceError):
    """Ranks made calls that do not agree. Nothing was written, and the job can carry on."""


class RankLostError(RingReduceError):
    """A rank that the operation needs has exited or shut down."""


class StallError(RingReduceError):
    """An operation made no progress until its deadline. The job cannot carry on.

    A tensor that was reduced in place may be partly written, and the job fails when this rank
    exits. After `shutdown()` on all ranks, `init()` opens a new job, which can end well.

    Blocking calls, `synchronize` and `poll` keep the deadline, and a rank in `join` starts afresh
    with each operation. In `init` and `add_process_set` the warning takes at least 20 s and the
    deadline 60 s, and there it may end the process instead of raising.
    """


class HostsUpdatedInterrupt(RuntimeError):
    """Workers are to join or leave an elastic job. `elastic.run` catches this, and keeps the state.

    `skip_sync` has no effect.
    """

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__()
        self.skip_sync = skip_sync


HorovodInternalError = RingReduceError

# Tracebacks and pickles should show the names that users import.
for _error in (RingReduceError, MismatchError, RankLostError, StallError):
    _error.__module__ = "ringreduce"
