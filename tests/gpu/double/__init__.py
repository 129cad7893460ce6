"""A GPU made of host memory, behind the real CuPy package.

`install` replaces the names through which CuPy reaches a driver, and leaves the rest, such as
cupy.cuda.nccl, as it is. The device runs queued work as late as CUDA's rules allow, and its pools
hand freed memory out again at once. So a missing wait gives a wrong number, and memory that is
freed while another stream may still use it is reported as a fault.
"""

import importlib
import operator

import cupy

from . import arrays, memory, nccl, streams

REPLACEMENTS = {
    "ndarray": arrays.ndarray,
    "empty": arrays.empty,
    "asarray": arrays.asarray,
    "from_dlpack": arrays.from_dlpack,
    "RawKernel": arrays.RawKernel,
    "get_default_memory_pool": lambda: memory.cupys_pool,
    "cuda.MemoryPool": lambda: memory.Pool(),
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
    cupy.cuda.set_allocator(memory.cupys_pool.malloc)
    for path, replacement in REPLACEMENTS.items():
        owner, _, name = path.rpartition(".")
        setattr(operator.attrgetter(owner)(cupy) if owner else cupy, name, replacement)
    # It is imported only now, since it keeps some of CuPy's names.
    importlib.import_module("ringreduce.core.tensors.cuda")._driver = lambda: streams
