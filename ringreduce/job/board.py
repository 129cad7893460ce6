"""Lets ranks tell each other things while their programs are busy elsewhere."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

from ringreduce.core.groups.group import Group
from ringreduce.job.leaving import leave

# A read waits at most this long, so that the reading thread can see to other things.
READING_SECONDS = 0.1


class Board:
    """A board carries messages, called posts. Each rank reads all of them, in the same order.

    It does so in a thread of its own, which has `group` for the collectives that posts call for.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.is_closed = False
        self._thread: threading.Thread | None = None

    def read_with(self, reader: Callable[[], None]) -> None:
        """Start the thread. When `reader` returns, the board ends on all ranks."""

        def run() -> None:
            try:
                reader()
            finally:
                leave([self.group])

        self._thread = threading.Thread(target=run, name="ringreduce-board", daemon=True)
        self._thread.start()

    def post(self, thing: object) -> None:
        self.group.engine.post(pickle.dumps(thing))

    def read(self) -> list[tuple[int, Any]]:
        """Return the (sender, post) pairs of the next round, or none after READING_SECONDS."""
        return [
            (rank, pickle.loads(text)) for rank, text in self.group.engine.listen(READING_SECONDS)
        ]

    def close(self) -> None:
        """Ask the reader to return. It is safe in a finalizer."""
        self.is_closed = True

    def is_read(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait_until_left(self) -> None:
        if self._thread:
            self._thread.join()
