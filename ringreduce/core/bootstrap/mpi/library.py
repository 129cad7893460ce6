"""Loads and starts MPI through mpi4py."""

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ringreduce import _native
from ringreduce.core.bootstrap.mpi.policy import MpiPolicy
from ringreduce.core.errors import RingReduceError
from ringreduce.core.process import ending
from ringreduce.core.process.environment import (
    HOW_TO_GET_MPI,
    LaunchedSize,
    launched_size,
    was_launched_by_mpi,
)
from ringreduce.core.process.launched import report, report_arrival

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_MODULE = "mpi4py.MPI"
_policy = MpiPolicy()


def is_loaded() -> bool:
    return bool(sys.modules.get(_MODULE))


def hide() -> None:
    sys.modules.setdefault(_MODULE, None)  # type: ignore[arg-type]


def is_wanted() -> bool:
    """Return False under plain `python` and `srun -n1`, where a single rank needs no MPI."""
    if is_loaded():
        return True
    launched = launched_size()
    if launched and launched.variable == "SLURM_STEP_NUM_TASKS":
        return launched.size > 1
    return was_launched_by_mpi()


def has_started_the_job() -> bool:
    """Did an MPI that this process can load start it? Programs often set torch's variables too."""
    if not was_launched_by_mpi() and not is_loaded():
        return False
    try:
        _load()
    except (ImportError, RuntimeError):
        return False
    mpi = sys.modules[_MODULE]
    is_running = mpi.Is_initialized() and not mpi.Is_finalized()
    return was_launched_by_mpi() or (is_running and mpi.COMM_WORLD.size > 1)


def is_communicator(value: object) -> bool:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].Comm)


def start(before_finalize: Callable[[], None]) -> "Intracomm | None":
    """Return MPI's world, or None if there is no MPI and a single rank was asked for."""
    launched = launched_size()
    try:
        _load()
    except (ImportError, RuntimeError) as error:
        if launched and launched.size == 1:
            return None
        raise RingReduceError(
            f"This process was started as one of several ranks, but no MPI library could be "
            f"loaded. {HOW_TO_GET_MPI} Or start the job with ringrun, which needs none."
        ) from error
    from mpi4py import MPI

    ending.set_policy(_policy)
    if MPI.Is_finalized():
        raise RingReduceError("MPI has been finalized, and cannot start again in this process.")
    report_arrival()
    if not MPI.Is_initialized():
        if launched and _would_abort_in_init(launched):
            raise _foreign_launcher(launched)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    _arrange_ending(before_finalize)
    if launched and launched.size > 1 and MPI.COMM_WORLD.size == 1:
        raise _foreign_launcher(launched)
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise RingReduceError(
            f"ringreduce needs MPI_THREAD_MULTIPLE, which {name()} was not started with. "
            "Leave mpi4py.rc.thread_level at its default, or use an MPI built with thread support."
        )
    return MPI.COMM_WORLD


def name() -> str:
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def native_communicator(comm: "Intracomm") -> _native.MpiCommunicator:
    from mpi4py import MPI

    handle_bytes = MPI._sizeof(comm)
    return _native.open_mpi_communicator(
        MPI.__file__, handle_bytes, MPI.BYTE.handle, MPI.ANY_SOURCE, comm.handle
    )


def will_finalize() -> bool:
    return _arrange_ending.cache_info().currsize > 0


def _load() -> None:
    if _MODULE not in sys.modules:
        import mpi4py

        mpi4py.rc.initialize = mpi4py.rc.finalize = False
        import mpi4py.MPI


@functools.cache
def _arrange_ending(before_finalize: Callable[[], None]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    _policy.ranks_met(world.rank, world.size, native_communicator(world))

    def on_finalize(*_: object) -> None:
        before_finalize()
        report("left")

    # MPI_Finalize first deletes the attributes of COMM_SELF, which lets us stop using MPI in time
    # if the program finalizes it.
    key = MPI.Comm.Create_keyval(delete_fn=on_finalize)
    MPI.COMM_SELF.Set_attr(key, None)


def _would_abort_in_init(launched: LaunchedSize) -> bool:
    """Open MPI's launcher speaks only PMIx, and an MPICH built without it aborts."""
    from mpi4py import MPI

    return (
        launched.variable == "OMPI_COMM_WORLD_SIZE"
        and "PMI_FD" not in os.environ
        and MPI.get_vendor()[0] == "MPICH"
        and "pmix" not in MPI.Get_library_version().lower()
    )


def _foreign_launcher(launched: LaunchedSize) -> RingReduceError:
    return RingReduceError(
        f"The launcher started {launched.size} ranks ({launched.variable}={launched.size}), but "
        f"{name()}, the MPI library that was loaded, sees a job of 1: the launcher belongs "
        "to another MPI. Start the job with ringrun, or with that library's own mpiexec. To use "
        "the launcher's MPI instead, set MPI4PY_LIBMPI to the path of its libmpi."
    )
