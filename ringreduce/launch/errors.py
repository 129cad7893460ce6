from ringreduce.core.errors import RingReduceError


class LaunchError(RingReduceError):
    """The job cannot be started, or has failed; the message says what to do."""


class RankTraceback(Exception):
    """Holds a rank's traceback, as the cause of the exception that the driver raises again."""
