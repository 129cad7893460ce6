"""Tells a SIGINT to our whole process group, as from Ctrl-C, from one to this process alone.

A Python handler is not told who sent a signal. But the group's ends this idle child too.
"""

import contextlib
import signal
import subprocess


class Witness:
    def __init__(self) -> None:
        # By waiting for its input, it also ends if this process is killed.
        script = "trap '' USR1 USR2; read line"
        self._shell = subprocess.Popen(script, shell=True, stdin=subprocess.PIPE)

    def was_interrupted(self) -> bool:
        """Asking ends it, so ask only once."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._shell.communicate(timeout=1)
        return self._shell.returncode == -signal.SIGINT

    def close(self) -> None:
        with self._shell:
            self._shell.kill()
