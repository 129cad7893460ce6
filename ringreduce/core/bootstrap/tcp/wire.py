"""What a worker of an elastic job and its coordinator say to each other.

A *worker* is a process that lives through several jobs, in each of which it has a rank. The
*coordinator* runs in the launcher, and decides which workers form each job. A message is a line of
JSON: a list of one of these words and its arguments.
"""

import json
import socket
from contextlib import suppress
from typing import Any

PURPOSE = "worker"

# A worker says these.
READY = "ready"  # for a job: its newest commit (None in init), and any error and if it is a stall
LISTENING = "listening"  # the job's number, and an Attendee
TRAINING = "training"  # It has entered elastic.run.
SYNCED = "synced"  # the job's number, and the words for where training goes on
FINISHED = "finished"  # the job's number. The function that elastic.run wraps has returned.
EXITING = "exiting"

# The coordinator says these.
ALONE = "alone"  # Start up without the others. The rank and the hosts of the likely job follow.
INVITED = "invited"  # the job's number, an address to listen on, and if all are on one host
FORMED = "formed"  # the rank, all Attendees, and a random text
BROKEN = "broken"  # the reason that the job cannot go on
CHANGE = "change"  # Workers are to join or leave.
DONE = "done"  # All have finished.
DISMISSED = "dismissed"

# A commit is a list of numbers, of which a later one is greater. This stands for having none.
NO_COMMIT = [-1]


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._unread = connection, b""

    def say(self, *message: object) -> None:
        """If the other end has gone, `hear` says so."""
        with suppress(OSError):
            self.connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def hear(self) -> list[list[Any]] | None:
        """Wait for some bytes, and return the messages that they complete, or None at the end."""
        with suppress(OSError):
            if data := self.connection.recv(1 << 16):
                *lines, self._unread = (self._unread + data).split(b"\n")
                return list(map(json.loads, lines))
        return None
