"""Starts a module of this package in another Python."""

import sys
from pathlib import Path


def bare_command(module: str) -> list[str]:
    """Return a command that starts a module of `launch.rank` quickly, without site packages."""
    return [sys.executable, "-IS", str(Path(__file__).with_name("bare.py")), module]


def as_main(module: str) -> list[str]:
    """Return arguments that act like `python -m module`, but search the working folder last.

    That folder may be a clone, whose uncompiled source would hide what is installed.
    """
    run = f"runpy.run_module({module!r}, None, '__main__', True)"
    return ["-c", f"import sys; sys.path.sort(key=lambda path: not path); import runpy; {run}"]
