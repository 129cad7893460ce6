"""Tells whether a SIGINT went to our whole process group, as Ctrl-C does, or only to us.

A Python handler is not told who sent a signal, but one sent to the group also ends an idle child.
"""

import contextlib
import signal
import subprocess


class Witness:
    def __init__(self) -> None:
        # The child waits for input from us, so it also ends if this process is killed.
        script = "trap '' USR1 USR2; read line"
        self._shell = subprocess.Popen(script, shell=True, stdin=subprocess.PIPE)

    def was_interrupted(self) -> bool:
        """This ends the child, so call it only once."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._shell.communicate(timeout=1)
        return self._shell.returncode == -signal.SIGINT

    def close(self) -> None:
        with self._shell:
            self._shell.kill()
