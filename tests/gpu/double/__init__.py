"""A GPU made of host memory, behind the real CuPy package.

`install` replaces the names through which CuPy reaches a driver, and leaves the rest, such as
cupy.cuda.nccl, as it is. The device runs queued work as late as CUDA's rules allow and poisons
freed memory, so a missing wait or an early free gives a wrong number.
"""

import operator

import cupy

from . import arrays, memory, nccl, streams

REPLACEMENTS = {
    "ndarray": arrays.ndarray,
    "empty": arrays.empty,
    "asarray": arrays.asarray,
    "from_dlpack": arrays.from_dlpack,
    "RawKernel": arrays.RawKernel,
    "cuda.Stream": streams.Stream,
    "cuda.Event": streams.Event,
    "cuda.get_current_stream": streams.get_current_stream,
    "cuda.alloc_pinned_memory": memory.alloc_pinned_memory,
    "cuda.driver.ctxGetCurrent": streams.ctxGetCurrent,
    "cuda.runtime.getDevice": streams.getDevice,
    "cuda.runtime.setDevice": streams.setDevice,
    "cuda.runtime.getDeviceCount": streams.getDeviceCount,
    "cuda.runtime.deviceGetPCIBusId": streams.deviceGetPCIBusId,
    "cuda.runtime.getDeviceProperties": streams.getDeviceProperties,
    "cuda.runtime.deviceCanAccessPeer": streams.deviceCanAccessPeer,
    "cuda.runtime.eventQuery": streams.eventQuery,
    "cuda.runtime.memcpyAsync": memory.memcpyAsync,
}


def install():
    nccl.load()
    for path, replacement in REPLACEMENTS.items():
        owner, _, name = path.rpartition(".")
        setattr(operator.attrgetter(owner)(cupy) if owner else cupy, name, replacement)
