"""The logger that all notices go through."""

import logging
import sys

logger = logging.getLogger("ringreduce")


class _Fallback(logging.Handler):
    """Writes to stderr for as long as the program has set up no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            # A single write keeps the lines of different ranks from mixing.
            sys.stderr.write(f"ringreduce: {record.getMessage()}\n")
            sys.stderr.flush()


_fallback = _Fallback()


def configure(level: int | None) -> None:
    logger.addHandler(_fallback)
    if level is not None:
        logger.setLevel(level)
