"""What ringrun knows of each rank, and how it describes a rank's failure."""

import enum
import re
import signal
from dataclasses import dataclass, field

from ringreduce.core.errors import RankLostError, RingReduceError, StallError

VANISHED = 256  # This is the status of a rank that exits with 0 but leaves the others waiting.

_TAIL_BYTES = 16 << 10
_LONGEST_REASON = 1000
_TRACEBACK = "Traceback (most recent call last):"
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# A failing rank prints this last, and it adds nothing to ringrun's message.
_FAREWELL = re.compile(r"ringreduce: .* failed.*; ending the job")
_CAUSED_ELSEWHERE = tuple(
    f"{error.__module__}.{error.__name__}:"
    for error in (RankLostError, StallError, RingReduceError)
)


class Stage(enum.Enum):
    """How far a rank's program has come, by its reports."""

    UNKNOWN = enum.auto()
    ARRIVING = enum.auto()
    JOINED = enum.auto()
    LEFT = enum.auto()  # It has finalized MPI, and runs on.
    EXITING = enum.auto()


@dataclass
class Rank:
    number: int
    host: str | None = None  # It is known once the rank has started.
    stage: Stage = Stage.UNKNOWN
    has_ended: bool = False
    has_ended_well: bool = False  # It has exited with 0, and not on the launcher's signal.
    failure: int = 0  # the status, or minus the signal
    silent_seconds: float = 0
    frozen_seconds: float = 0
    stderr_tail: bytes = b""
    unread_report: bytearray = field(default_factory=bytearray)
    title: str = "rank"  # In an elastic job, the number is that of a worker.

    def __str__(self) -> str:
        return f"{self.title} {self.number} on {self.host}"

    @property
    def is_done(self) -> bool:
        """Its program has come to its end, though the process may wait in MPI_Finalize."""
        return self.has_ended or self.stage is Stage.EXITING

    def add_stderr(self, data: bytes) -> None:
        self.stderr_tail = (self.stderr_tail + data)[-_TAIL_BYTES:]

    @property
    def exit_status(self) -> int:
        return 1 if self.failure == VANISHED else as_exit_status(self.failure)

    def follows_another(self) -> bool:
        """Does its last error point to a cause on another rank?"""
        return self._last_words().startswith(_CAUSED_ELSEWHERE)

    def has_lost_a_rank(self) -> bool:
        return self._last_words().startswith(_CAUSED_ELSEWHERE[0])

    def describe_failure(self) -> str:
        how = how_it_ended(self.failure)
        if self.failure == VANISHED:
            how = "exited without leaving the job, as os._exit(0) does. Use sys.exit"
        words = self._last_words()
        if self.failure == -signal.SIGKILL and not words.startswith("ringreduce:"):
            how += ", as happens when memory runs out"
        ending = f". Its last message:\n  {words}" if words else "."
        failed = "failed" if self.follows_another() else "failed first"
        return f"{self} {failed}: it {how}{ending}"

    def _last_words(self) -> str:
        """Return the exception of a traceback that ends the output, or else the last line."""
        text = _COLOURS.sub("", self.stderr_tail.decode(errors="replace"))
        lines = [line for line in text.splitlines() if line.strip()]
        lines = [line for line in lines if not _FAREWELL.fullmatch(line)]
        first = len(lines) - 1
        if _TRACEBACK in lines and self.failure == 1:
            start = len(lines) - lines[::-1].index(_TRACEBACK)
            error = next((at for at in range(start, first) if lines[at][0] != " "), first)
            # Much output since then means that the rank went on.
            first = error if first - error < 10 else first
        return "\n  ".join(lines[first:])[:_LONGEST_REASON]


def as_exit_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = (each.name for each in signal.Signals if each == -status)
    return f"was killed by {next(names, f'signal {-status}')}"
