"""What ringrun and the keepers of its ranks tell each other, by way of the spawner.

A briefing goes out in environment variables, where mpiexec cannot take any of it for an option.
Records come back on the keepers' stderr. A rank itself speaks through its report pipe, which the
keeper relays. Signals go out as orders, on a TCP line that each keeper opens to ringrun.
"""

import binascii
import marshal
import re
import zlib
from collections.abc import Iterator, MutableMapping
from typing import NamedTuple

_BRIEFING = "_RINGREDUCE_BRIEFING"
_LONGEST_VARIABLE = 100_000  # Linux allows 128 KiB
SECONDS_BETWEEN_SIGNS_OF_LIFE = 2.0

# The kinds of record, and what each holds.
STARTED = b"s"  # the host's name
STDOUT, STDERR = b"o", b"e"
REPORT = b"r"  # what the rank wrote to its report pipe
ALIVE = b"a"  # FROZEN if the rank is stopped, and else nothing
ENDED = b"x"  # the status, or minus the signal
STOPPED = b"z"  # the same, after the launcher's signal

FROZEN = b"frozen"

# An order is one of these, and then a byte with the signal's number.
PASS_ON = b"p"  # The program gets the signal, and its keeper stays.
STOP = b"s"  # The keeper's whole process group gets it.
CLEAR_UP = b"c"  # The job is about to be stopped. The keeper answers with one byte.
LINE = "keeper"  # This is the purpose of a keeper's call.
# These say where to call, and hold the key. The library reads them too, in a job without MPI.
LAUNCHER_VARIABLE, SECRET_VARIABLE = "_RINGREDUCE_LAUNCHER", "RINGREDUCE_SECRET"

# The words that begin a line on the report pipe. The library in the rank writes these:
ARRIVING = b"arriving"  # It waits for the other ranks. Its process id follows.
JOINED, LEFT = b"joined", b"left"
EXITING = b"exiting"  # The status follows.
# And worker.py writes these, for `ringreduce.run`:
WANTS_MORE = b"more"  # It asks for the next chunk of the pickled call on stdin.
RETURNED, RAISED = b"result", b"error"  # A pickle follows, in base 64.
HAS_OWN_CALL = "--own-call"  # With this argument, every worker finds the whole call on its stdin.

# Launchers read pipes in multiples of this, so they never split a record and mix it with another.
_RECORD_BYTES = 512
_DATA_BYTES = 369
_RECORD = re.compile(rb"@ringrun ([0-9a-f]{6}) (\w) ([\w+/=]*) *\n")


class Briefing(NamedTuple):
    command: list[bytes]
    folder: bytes
    variables: dict[bytes, bytes]
    defaults: dict[bytes, bytes]  # These apply only where a variable is still unset.
    defaults_by_address: dict[str, dict[bytes, bytes]]  # These are for the host with that address.
    terminals: tuple[tuple[int, int] | None, ...]  # columns and lines, for stdout and stderr
    # If set, rank 0's keeper stays until ringrun has all the records and sends SIGUSR1. Some
    # launchers would otherwise exit and drop output that is still on its way.
    holds_job_open: bool = False

    def as_variables(self) -> dict[str, str]:
        text = binascii.b2a_base64(zlib.compress(marshal.dumps(tuple(self))), newline=False)
        starts = enumerate(range(0, len(text), _LONGEST_VARIABLE))
        return {f"{_BRIEFING}{n}": text[at : at + _LONGEST_VARIABLE].decode() for n, at in starts}

    @classmethod
    def take_from(cls, environ: MutableMapping[str, str]) -> "Briefing":
        parts: list[str] = []
        while part := environ.pop(f"{_BRIEFING}{len(parts)}", None):
            parts.append(part)
        return cls(*marshal.loads(zlib.decompress(binascii.a2b_base64("".join(parts)))))


class Record(NamedTuple):
    rank: int
    kind: bytes
    data: bytes

    def encoded(self) -> Iterator[bytes]:
        """Return blocks of lines, each of which must be written in one call."""
        lines = []
        for start in range(0, len(self.data) or 1, _DATA_BYTES):
            text = binascii.b2a_base64(self.data[start : start + _DATA_BYTES], newline=False)
            line = b"@ringrun %06x %s %s" % (self.rank, self.kind, text)
            lines.append(line.ljust(_RECORD_BYTES - 1) + b"\n")
        at_once = 4096 // _RECORD_BYTES  # A pipe writes 4,096 bytes atomically.
        return (b"".join(lines[at : at + at_once]) for at in range(0, len(lines), at_once))


def split_record(line: bytes) -> tuple[bytes, Record | None]:
    """Split a line of the spawner's output into its own text and the record, if there is one."""
    match = _RECORD.fullmatch(line, len(line) - _RECORD_BYTES)
    if not match or len(line) < _RECORD_BYTES:
        return line, None
    return line[: match.start()], Record(int(match[1], 16), match[2], binascii.a2b_base64(match[3]))
