"""Starts the keepers of one host's ranks, in a job without MPI.

Its variables come on stdin, since other users can read a command line. The rest is the first
rank's input.
"""

import contextlib
import marshal
import os
import signal
from collections.abc import Mapping

from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.environment import place_of
from ringreduce.launch.rank.keeper import Keeper
from ringreduce.launch.rank.protocol import Briefing, Record
from ringreduce.launch.rank.signals import CAUGHT, open_line

_LENGTH_BYTES = 4


def as_input(variables: Mapping[str, str]) -> bytes:
    data = marshal.dumps(dict(variables))
    return len(data).to_bytes(_LENGTH_BYTES, "big") + data


def main(arguments: list[str]) -> None:
    """The arguments are the first keeper's number, how many to start, and the first's place."""
    first, count, first_rank, size, first_slot, neighbours = map(int, arguments)
    os.environ.update(marshal.loads(_read(int.from_bytes(_read(_LENGTH_BYTES), "big"))))
    briefing, ranks = Briefing.take_from(os.environ), {}
    for number in CAUGHT:  # The keepers see to these, and this process ends when they have.
        signal.signal(number, signal.SIG_IGN)
    for rank in range(first, first + count):
        if (line := open_line(rank)) is None:  # The ranks would wait in vain to meet there.
            where = os.environ[protocol.LAUNCHER_VARIABLE].replace(" ", " port ")
            raise SystemExit(f"{os.uname().nodename} cannot connect to ringrun at {where}")
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            if offset := rank - first:
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            Keeper(
                rank,
                briefing,
                place_of([first_rank + offset, size, first_slot + offset, neighbours]),
                line,
            ).run()
        line.close()
        ranks[pid] = rank
    while ranks:
        pid, status = os.wait()
        rank, status = ranks.pop(pid), os.waitstatus_to_exitcode(status)
        if status:  # The keeper may have been killed before it could report or clear up.
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.write(2, *Record(rank, protocol.ENDED, b"%d" % status).encoded())


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := os.read(0, size - len(data))):
            raise SystemExit("ringrun's briefing did not arrive on stdin. Check the login scripts.")
        data += piece
    return data
