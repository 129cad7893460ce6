"""In eager mode an error has Horovod's type, from tf.errors, as well as its own."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from ringreduce.core.errors import MismatchError, RingReduceError


@functools.cache
def _with_horovods_type(ours: type) -> type[Exception]:
    theirs = tf.errors.InvalidArgumentError
    if issubclass(ours, RingReduceError):
        theirs = (
            tf.errors.FailedPreconditionError if ours is MismatchError else tf.errors.UnknownError
        )
    return type(ours.__name__, (theirs, ours), {"__module__": "ringreduce.tensorflow"})


@contextmanager
def as_horovods() -> Iterator[None]:
    try:
        yield
    except (RingReduceError, ValueError, TypeError) as error:
        if type(error) not in (ValueError, TypeError) and type(error).__module__ != "ringreduce":
            raise
        ours: type = type(error)
        both = _with_horovods_type(ours)(None, None, str(error))
        raise both.with_traceback(error.__traceback__) from None
