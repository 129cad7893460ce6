"""Runs a command in a terminal, and shows what is on the screen."""

import contextlib
import os
import subprocess
import termios

import pyte

from jobs import environment


def screen_after(data, columns=80):
    screen = pyte.Screen(columns, 50)
    pyte.ByteStream(screen).feed(data)
    return [line.rstrip() for line in screen.display if line.strip()]


@contextlib.contextmanager
def in_a_terminal(command, mpi):
    """Gives the keyboard, and a function that reads until some text appears or the job ends."""
    keyboard, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (50, 60))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    command = ["timeout", "120", "setsid", "--ctty", "--wait", *map(str, command)]
    seen = bytearray()

    def read_until(text=None):
        with contextlib.suppress(OSError):
            while text is None or text not in seen:
                seen.extend(os.read(keyboard, 4096))
        return screen_after(bytes(seen), 60)

    with subprocess.Popen(command, env=environment(mpi), **streams) as process:
        os.close(terminal)
        yield process, keyboard, read_until
    os.close(keyboard)
