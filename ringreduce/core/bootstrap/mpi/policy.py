"""How a process ends if MPI's launcher started it.

MPI_Finalize waits for every rank. So after a failure the process aborts the whole job instead.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

from ringreduce.core.process.launched import LaunchedPolicy


class MpiPolicy(LaunchedPolicy):
    def job_opened(self, size: int) -> None:
        super().job_opened(size)
        # MPICH removes this file only if the job ends well. By now all ranks have mapped it.
        with contextlib.suppress(OSError):
            for path in _mapped_files("mpich_shm_") if size == self._world_size > 1 else ():
                os.unlink(path)

    def program_failed(self, who: str) -> None:
        if _is_ended_by_mpi4py():  # Otherwise our native exit handler says this.
            print(f"ringreduce: {who} failed; ending the job", file=sys.stderr, flush=True)

    def exiting(self) -> None:
        super().exiting()
        if self._must_abort and _is_ended_by_mpi4py():
            from mpi4py.run import set_abort_status

            # mpi4py would finalize, and so wait, before our native handler runs.
            set_abort_status(1)

    def launchers_files(self) -> list[str]:
        return _mapped_files(r"(?:sm|vader)_segment\.")


def _is_ended_by_mpi4py() -> bool:
    return sys.modules["mpi4py"].rc.finalize is not False


def _mapped_files(prefix: str) -> list[str]:
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    return re.findall(rf"/dev/shm/{prefix}\S+$", mapped, re.MULTILINE)
