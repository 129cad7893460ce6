"""Every call that touches a device through CuPy: streams, events, memory and kernels.

Selecting a device opens a context on it, which takes some hundred MiB. So nothing here selects
one merely to restore it, as `with cupy.cuda.Device(...)` would.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringreduce.core.errors import RingReduceError
from ringreduce.core.tensors import tensorflow_capsules

try:
    import cupy
except ImportError as error:
    raise ImportError(
        f"GPU tensors need CuPy, which cannot be imported ({error}). In the ringreduce source, run "
        '`pip install ".[cuda13]"`, or ".[cuda12]" if nvidia-smi shows CUDA 12.'
    ) from error

GpuArray: TypeAlias = Any
Stream: TypeAlias = Any
Event: TypeAlias = Any

NO_GPU = "a GPU is needed, and CuPy finds none. Check nvidia-smi and CUDA_VISIBLE_DEVICES."

_NOT_READY = 600  # cudaErrorNotReady
_DLPACK_CUDA = 2
_THREADS = 256
_STAYING = nullcontext()


def device_count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:  # There is no driver, or no GPU.
        return 0


def own_device(local_rank: int) -> int:
    """The device that this thread has chosen, or else the local rank's."""
    if not device_count():
        raise RingReduceError(NO_GPU)
    if cupy.cuda.driver.ctxGetCurrent():
        return int(cupy.cuda.runtime.getDevice())
    return local_rank % device_count()


def make_default(local_rank: int) -> None:
    """Have this thread's new arrays land on its `own_device`."""
    if device_count() > 1 and (device := own_device(local_rank)) != cupy.cuda.runtime.getDevice():
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # The GPU may be full, and never needed.
            use_device(device)


def use_device(device: int) -> None:
    cupy.cuda.runtime.setDevice(device)


def on_device(device: int) -> AbstractContextManager[None]:
    before = cupy.cuda.runtime.getDevice()
    return _STAYING if before == device else _switching(before, device)


@contextmanager
def _switching(before: int, device: int) -> Iterator[None]:
    had_context = cupy.cuda.driver.ctxGetCurrent()
    use_device(device)
    try:
        yield
    finally:
        if had_context:
            use_device(before)


def bus_id(device: int) -> str:
    return str(cupy.cuda.runtime.deviceGetPCIBusId(device))


def device_name(device: int) -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(device)["name"].decode())


def can_reach(device: int, peer: int) -> bool:
    return bool(cupy.cuda.runtime.deviceCanAccessPeer(device, peer))


def device_of(tensor: Any) -> int:
    if isinstance(tensor, cupy.ndarray):
        return int(tensor.data.device_id)
    kind, device = tensor.__dlpack_device__()
    if tensorflow_capsules.is_tensorflows(tensor):
        return tensorflow_capsules.cuda_devices()[int(device)]
    # Managed memory says device 0, wherever it is.
    return int(device) if kind == _DLPACK_CUDA else device_of(cupy.from_dlpack(tensor))


def view_of(tensor: Any, what: str) -> GpuArray:
    """A CuPy array over the tensor's memory, which is ready for the current stream."""
    if isinstance(tensor, cupy.ndarray):
        return tensor
    with on_device(device_of(tensor)):
        if tensorflow_capsules.is_tensorflows(tensor):
            tensor = tensorflow_capsules.capsule_of(tensor)
        return from_dlpack(tensor, what)


def from_dlpack(tensor_or_capsule: Any, what: str) -> GpuArray:
    try:
        return cupy.from_dlpack(tensor_or_capsule)
    except NotImplementedError as error:
        raise TypeError(
            f"CuPy cannot read {what} ({error}). bfloat16 needs CuPy 14, NumPy 2.1.2 and "
            "ml_dtypes, or later."
        ) from None


def are_cupy_on(device: int, tensors: list[Any]) -> bool:
    if set(map(type, tensors)) != {cupy.ndarray}:
        return False
    return {tensor.data.device_id for tensor in tensors} == {device}


def is_cupy(tensor: object) -> bool:
    return isinstance(tensor, cupy.ndarray)


def empty(shape: tuple[int, ...], dtype: Any) -> GpuArray:
    """Once it is freed, the current stream may reuse its memory without waiting for others."""
    return cupy.empty(shape, dtype)


def from_host(array: NDArray[Any]) -> GpuArray:
    return cupy.asarray(array)


def pinned(size: int) -> NDArray[Any]:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)


def copy(target: int, source: int, size: int, stream: Stream) -> None:
    """Queue a copy between any two addresses in device or pinned memory."""
    if size and target != source:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)


def new_stream() -> Stream:
    """Return a stream that the default stream does not implicitly wait for."""
    return cupy.cuda.Stream(non_blocking=True)


def current_stream() -> Stream:
    """Return the current stream, in a form that other threads can use too."""
    stream = cupy.cuda.get_current_stream()
    # The null stream is ordered with every thread's default stream, both ways.
    return cupy.cuda.Stream.null if stream.ptr == cupy.cuda.runtime.streamPerThread else stream


@contextmanager
def on_stream(device: int, handle: int) -> Iterator[None]:
    """Make another framework's stream the current one."""
    with on_device(device), _external_stream(handle):
        yield


@functools.lru_cache(256)
def _external_stream(handle: int) -> Stream:
    if handle == 0:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream.
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)


def record(stream: Stream) -> Event:
    return stream.record(cupy.cuda.Event(disable_timing=True))


def has_fired(event: Event) -> bool:
    """Unlike `event.done`, this raises if the device has failed."""
    status = cupy.cuda.runtime.eventQuery(event.ptr)
    if status not in (0, _NOT_READY):
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return bool(status == 0)


@functools.cache
def _kernel(source: Path, name: str) -> Any:
    return cupy.RawKernel(source.read_text(), name)


def launch(source: Path, name: str, blocks: int, *arguments: int) -> None:
    """Run a kernel on the current stream. Every argument is an address or a 64-bit count."""
    _kernel(source, name)((blocks,), (_THREADS,), tuple(map(np.uint64, arguments)))
