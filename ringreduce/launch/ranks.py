"""What ringrun knows of each rank, and how it words one's failure."""

import re
import signal
from dataclasses import dataclass, field

from ringreduce.core.errors import RankLostError, RingReduceError, StallError

_TAIL_BYTES = 16 << 10
_LONGEST_REASON = 1000
_TRACEBACK = "Traceback (most recent call last):"
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# The rank's own farewell, which adds nothing to ours.
_FAREWELL = re.compile(r"ringreduce: .* failed.*; ending the job")
_CAUSED_ELSEWHERE = tuple(
    f"{error.__module__}.{error.__name__}:"
    for error in (RankLostError, StallError, RingReduceError)
)


@dataclass
class Rank:
    number: int
    host: str | None = None  # known once it has started
    has_ended: bool = False
    failure: int = 0  # the status, or minus the signal
    silent_seconds: float = 0
    stderr_tail: bytes = b""
    unread_report: bytearray = field(default_factory=bytearray)

    def add_stderr(self, data: bytes) -> None:
        self.stderr_tail = (self.stderr_tail + data)[-_TAIL_BYTES:]

    @property
    def exit_status(self) -> int:
        return self.failure if self.failure > 0 else 128 - self.failure

    def follows_another(self) -> bool:
        """Did it fail for want of another rank, which may be about to report its own failure?"""
        return self._last_words().startswith(_CAUSED_ELSEWHERE)

    def describe_failure(self) -> str:
        how = f"exited with status {self.failure}"
        if self.failure < 0:
            how = f"was killed by {_signal_name(-self.failure)}"
        words = self._last_words()
        if self.failure == -signal.SIGKILL and not words.startswith("ringreduce:"):
            how += ", as happens when memory runs out"
        ending = f". Its last message:\n  {words}" if words else "."
        return f"rank {self.number} on {self.host} failed first: it {how}{ending}"

    def _last_words(self) -> str:
        """The exception of a traceback that ends the output, or else the last line."""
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


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
