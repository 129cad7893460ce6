"""Python imports this first in each rank, because ringrun puts its folder on PYTHONPATH.

Left to itself, mpi4py finalizes MPI at exit whatever the status. That waits for the other ranks, so
a `sys.exit(3)` would not end the job. It can be told not to only before the program imports it.
"""

import atexit
import contextlib
import importlib
import os
import sys


def _finalize_unless_ringreduce_will(pid: int) -> None:
    mpi = sys.modules.get("mpi4py.MPI")
    ours = sys.modules.get("ringreduce.core.bootstrap.mpi.library")
    if mpi is None or os.getpid() != pid or (ours and ours.will_finalize()):
        return
    # After an uncaught exception, exiting without finalizing makes the launcher end the job.
    if mpi.Is_initialized() and not mpi.Is_finalized() and not hasattr(sys, "last_value"):
        mpi.Finalize()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_run_the_sitecustomize_that_this_one_hides()
with contextlib.suppress(ImportError):
    import mpi4py

    mpi4py.rc.finalize = False
    atexit.register(_finalize_unless_ringreduce_will, os.getpid())
