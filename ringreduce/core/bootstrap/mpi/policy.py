"""How a process ends if MPI's launcher started it.

MPI_Finalize waits for every rank. So after a failure the process aborts the whole job instead.
"""

import contextlib
import functools
import os
import re
import socket
import sys
from pathlib import Path

from ringreduce import _native
from ringreduce.core.process.ending import Policy
from ringreduce.core.process.environment import launcher_pid


class MpiPolicy(Policy):
    def __init__(self) -> None:
        self._world_size = 1
        self._must_abort = False

    def mpi_started(self, world: _native.MpiCommunicator, rank: int, size: int) -> None:
        self._world_size = size
        _native.end_mpi_at_exit(world, f"rank {rank} on {socket.gethostname()}")

    def job_opened(self, size: int) -> None:
        if self._world_size > 1:
            _end_with_launcher()
        if size == self._world_size:
            self._must_abort = False  # Whatever failed before, no rank is stuck now.
            # MPICH removes this file only if the job ends well. By now all ranks have mapped it.
            with contextlib.suppress(OSError):
                for path in _mapped_files("mpich_shm_") if size > 1 else ():
                    os.unlink(path)

    def job_failed(self) -> None:
        self._must_abort = True

    def program_failed(self, who: str) -> None:
        if _is_ended_by_mpi4py():  # Otherwise our native exit handler says this.
            print(f"ringreduce: {who} failed; ending the job", file=sys.stderr, flush=True)

    def exiting(self) -> None:
        if not self._must_abort:
            return
        _native.abort_job_at_exit()
        if _is_ended_by_mpi4py():
            from mpi4py.run import set_abort_status

            # mpi4py would finalize, and so wait, before our native handler runs.
            set_abort_status(1)


def _is_ended_by_mpi4py() -> bool:
    return sys.modules["mpi4py"].rc.finalize is not False


@functools.cache
def _end_with_launcher() -> None:
    """Open MPI's ranks would outlive a launcher that is killed, and so would its shared memory."""
    with contextlib.suppress(OSError, AttributeError):  # pidfd_open needs Linux 5.3.
        if pid := launcher_pid():
            _native.end_with_launcher(os.pidfd_open(pid), _mapped_files(r"(?:sm|vader)_segment\."))


def _mapped_files(prefix: str) -> list[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return re.findall(rf"/dev/shm/{prefix}\S+$", mapped, re.MULTILINE)
