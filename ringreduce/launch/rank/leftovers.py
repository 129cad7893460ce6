"""Removes the files in /dev/shm that a rank leaves behind if it is ended during init()."""

import contextlib
import os
import re

# MPICH's file and ours have a name only until all of the host's ranks have opened them.
_NAMED = re.compile(rb"/dev/shm/(?:mpich_shm_|ringreduce-)\w+$")


class Leftovers:
    def __init__(self) -> None:
        self._paths: set[bytes] = set()

    def note_those_of(self, pid: int) -> None:
        """Call this while the process still lives."""
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            places = file.read().splitlines()
            for descriptor in os.scandir(b"/proc/%d/fd" % pid):
                with contextlib.suppress(OSError):
                    places.append(os.readlink(descriptor))
            self._paths |= {found[0] for place in places if (found := _NAMED.search(place))}

    def remove(self) -> None:
        while self._paths:
            with contextlib.suppress(OSError):  # Another keeper may have been quicker.
                os.unlink(self._paths.pop())
