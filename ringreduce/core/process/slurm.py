"""Tells a task of Slurm's srun from a program that was typed into `srun --pty bash`."""

import os
from collections.abc import Mapping


def slurm_place(environ: Mapping[str, str] = os.environ) -> tuple[int, int] | None:
    """Return this task's rank and the number of tasks, if srun has started it."""
    rank, size = environ.get("SLURM_PROCID", "0"), environ.get("SLURM_STEP_NUM_TASKS", "")
    if not (rank.isdecimal() and size.isdecimal()) or is_in_slurms_shell(environ):
        return None
    return int(rank), int(size)


def is_in_slurms_shell(environ: Mapping[str, str] = os.environ) -> bool:
    task = environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in environ or task == str(os.getpid()):
        return False
    try:  # The tasks of an srun that was typed there inherit the variable, but have no terminal.
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:
        return True
