"""Shows the ranks' output in whole lines, tagged by rank, and keeps progress bars live."""

import os
import re
import sys
import time
from collections.abc import Callable, Hashable
from typing import TextIO

_ERASE_LINE = b"\r\x1b[K"
_SECONDS_BETWEEN_SNAPSHOTS = 5
_LONGEST_LINE = 16 << 20
_LINE_PARTS = re.compile(rb"([\r\n])")


class Log:
    """A file, pipe or notebook. It gets whole lines, and now and then a progress bar's state."""

    def __init__(self, stream: TextIO) -> None:
        self.may_break = False  # If this is set, output is dropped once the stream has broken.
        self._stream = stream
        self._unfinished: dict[Hashable, tuple[bytes, bytearray]] = {}  # a tag and a line
        self._shown_at: dict[Hashable, float] = {}

    def write(self, source: Hashable, tag: bytes, data: bytes) -> None:
        _, line = self._unfinished.pop(source, (tag, bytearray()))
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._put(tag + _as_last_drawn(bytes(line) + end) + b"\n")
            line.clear()
            self._shown_at.pop(source, None)
        line += rest
        if b"\r" in rest:
            self._snapshot(source, tag, line)
        if line:
            self._unfinished[source] = tag, line
        if len(line) > _LONGEST_LINE:
            self.write(source, tag, b"\n")

    def _snapshot(self, source: Hashable, tag: bytes, line: bytearray) -> None:
        drawn, _, being_drawn = bytes(line).rpartition(b"\r")
        drawn = _as_last_drawn(drawn).rstrip(b"\r")
        line[:] = drawn + b"\r" + being_drawn
        now = time.monotonic()
        if now - self._shown_at.setdefault(source, now) >= _SECONDS_BETWEEN_SNAPSHOTS and drawn:
            self._put(tag + drawn + b"\n")
            self._shown_at[source] = now

    def end_lines(self) -> None:
        for source, (tag, _) in list(self._unfinished.items()):
            self.write(source, tag, b"\n")
        self.flush()

    def _put(self, data: bytes) -> None:
        if hasattr(self._stream, "buffer"):
            self._attempt(self._stream.buffer.write, data)
        else:
            self._stream.write(data.decode(errors="replace"))

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, step: Callable[..., object], *data: bytes) -> None:
        try:
            step(*data)
        except OSError:
            if not self.may_break:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


class Terminal(Log):
    """Shows output at once. An unfinished line is erased for another source's, then redrawn."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._on_screen: Hashable = None  # The cursor is in this source's unfinished line.

    def write(self, source: Hashable, tag: bytes, data: bytes) -> None:
        _, line = self._unfinished.pop(source, (tag, bytearray()))
        if self._on_screen != source:
            self._put(_ERASE_LINE if self._on_screen is not None else b"")
            self._draw(tag, line, at_start=True)
        self._draw(tag, data, at_start=not line or line.endswith(b"\r"))
        line = (line + data).rpartition(b"\n")[2]
        self._on_screen = source if line else None
        if line:
            self._unfinished[source] = tag, bytearray(_as_last_drawn(bytes(line[-_LONGEST_LINE:])))
        elif self._unfinished:
            self._on_screen, (tag, line) = next(reversed(self._unfinished.items()))
            self._draw(tag, line, at_start=True)

    def _draw(self, tag: bytes, data: bytes | bytearray, at_start: bool) -> None:
        for part in filter(None, _LINE_PARTS.split(data)):
            self._put(tag + part if at_start and part != b"\r" else part)
            at_start = part in (b"\r", b"\n")


def _as_last_drawn(line: bytes) -> bytes:
    """Drop what a carriage return has drawn over. One at the very end stays, as in CRLF."""
    text = line.rstrip(b"\r")
    return text.rpartition(b"\r")[2] + b"\r" * (text != line)


def open_outputs() -> tuple[Log, Log]:
    """Return writers for stdout and stderr. If both go to one terminal, they share a writer."""
    sys.stdout.flush()
    out, err = (Terminal(s) if s.isatty() else Log(s) for s in (sys.stdout, sys.stderr))
    if sys.stdout.isatty() and sys.stderr.isatty():
        return out, out if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()) else err
    return out, err
