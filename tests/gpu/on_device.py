"""Sets up a rank's GPU, real or not, as the variables from tests/helpers/gpu_jobs.py say.

Import it before ringreduce starts. As a program, it runs another: on_device.py [-m] NAME ARGS...
"""

import os
import runpy
import sys
import time
from pathlib import Path

import cupy
from mpi4py import MPI

REAL = "DOUBLE_BUILD" not in os.environ
# How data should travel: "nccl", or through the host for a "shared gpu" or because of "no nccl".
ROUTE = os.environ.get("GPU_ROUTE", "nccl")
_RANK, _SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size

if not REAL:
    import double

    double.install()

if ROUTE == "shared gpu":
    cupy.cuda.runtime.setDevice(0)
elif cupy.cuda.runtime.getDeviceCount() < _SIZE:
    # NCCL takes ranks that share a GPU if they seem to be on different hosts.
    os.environ.update(
        NCCL_HOSTID=f"r{_RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0"
    )
if ROUTE == "no nccl" and _RANK == _SIZE - 1:
    sys.modules["cupy_backends.cuda.libs.nccl"] = None

_SPIN = r"""extern "C" __global__ void spin(long long nanoseconds) {
  for (long long start = 0, now = 0; start == 0 || now - start < nanoseconds;) {
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    if (start == 0) start = now;
  }
}"""


def keep_busy(seconds=0.05):
    """Hold up the current stream, so that whatever fails to wait for it runs first."""
    if REAL:
        cupy.RawKernel(_SPIN, "spin")((1,), (1,), (cupy.int64(seconds * 1e9),))
    elif seconds > 1:  # the double is late anyway, but not for that long
        end = time.monotonic() + seconds
        double.streams.enqueue(None for _ in iter(lambda: time.monotonic() < end, False))


if __name__ == "__main__":
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
