"""Writes the input of a spawner's process, in a thread, since that may block for long.

The process has a session of its own, so that Ctrl-C reaches only ringrun. It would read the
terminal even while ringrun is in the background, so it gets a pipe instead.
"""

import contextlib
import os
import select
import threading

_SECONDS_BETWEEN_LOOKS = 0.1


class Feeder:
    def __init__(self, first: bytes, relays_stdin: bool) -> None:
        self.outlet, inlet = os.pipe()
        self.inlet = os.dup(
            inlet
        )  # The input ends once the thread and its owner have closed theirs.
        self._closed = threading.Event()
        arguments = inlet, first, relays_stdin
        threading.Thread(target=self._run, args=arguments, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self, inlet: int, first: bytes, relays_stdin: bool) -> None:
        with contextlib.suppress(OSError), open(inlet, "wb") as pipe:
            data = first
            while True:
                pipe.write(data)
                pipe.flush()
                if not relays_stdin or not (data := self._read()):
                    return

    def _read(self) -> bytes:
        while not self._closed.is_set():
            if select.select([0], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                if not _is_in_background() and not self._closed.is_set():
                    return os.read(0, 1 << 16)
                self._closed.wait(_SECONDS_BETWEEN_LOOKS)
        return b""


def _is_in_background() -> bool:
    with contextlib.suppress(OSError):  # The input is not our terminal.
        return os.tcgetpgrp(0) != os.getpgrp()
    return False
