from ringreduce.core.errors import RingReduceError


class LaunchError(RingReduceError):
    """The job cannot be started, or has failed; the message says what to do."""
