"""Every call that touches a device through CuPy: streams, events, memory and kernels.

Selecting a device opens a context on it, which takes some hundred MiB. So nothing here selects
one merely to restore it, as `with cupy.cuda.Device(...)` would.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ringreduce.core.errors import RingReduceError
from ringreduce.core.tensors import cuda_packages, tensorflow_capsules

try:
    import cupy
except ImportError as error:
    raise ImportError(
        f"GPU tensors need CuPy, which cannot be imported ({error}). {cuda_packages.get_cupy()}"
    ) from error

GpuArray: TypeAlias = Any
Stream: TypeAlias = Any
Event: TypeAlias = Any
Allocator: TypeAlias = Callable[[int], Any]
# A call that queues some work, with its arguments filled in.
Step: TypeAlias = Callable[[], object]

NO_GPU = "a GPU is needed, and CuPy finds none. Check nvidia-smi and CUDA_VISIBLE_DEVICES."

_NOT_READY = 600  # cudaErrorNotReady
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_DLPACK_CUDA = 2
_THREADS = 256
_STAYING = nullcontext()

current_allocator: Callable[[], Allocator] = cupy.cuda.get_allocator
allocating_with: Callable[[Allocator], AbstractContextManager[None]] = cupy.cuda.using_allocator

# While one of these is current, a framework keeps its tensors safe for work on the current stream.
guarding_allocators: set[Allocator] = set()
_kept: dict[Event, object] = {}  # Each is kept alive until its event has fired.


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


def current_device() -> int:
    device: int = cupy.cuda.runtime.getDevice()
    return device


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
    if tensorflow_capsules.is_tensorflows(tensor):
        return tensorflow_capsules.device_of(tensor)
    kind, device = tensor.__dlpack_device__()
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
    for tensor in tensors:
        if type(tensor) is not cupy.ndarray or tensor.data.device_id != device:
            return False
    return True


def wait_for(stream: Stream) -> None:
    """Make the current stream wait for what is now queued on another."""
    current_stream().wait_event(record(stream))


def is_cupy(tensor: object) -> bool:
    return isinstance(tensor, cupy.ndarray)


def empty(shape: tuple[int, ...], dtype: Any) -> GpuArray:
    """Once it is freed, the current stream may reuse its memory without waiting for others."""
    return cupy.empty(shape, dtype)


class _Lent(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    owner: object


def lent(address: int, size: int, owner: object) -> Any:
    """Return what an Allocator must, for the current device's memory that `owner` keeps alive."""
    memory = _Lent(address, size, None, current_device())
    memory.owner = owner
    return cupy.cuda.MemoryPointer(memory, 0)


def lent_until_idle(address: int, size: int, owner: object) -> Any:
    """Like `lent`, for a framework that would reuse the memory with no regard to our streams."""
    release_kept()
    pointer = lent(address, size, None)
    weakref.finalize(pointer.mem, _keep, owner, current_device(), current_stream()).atexit = False
    return pointer


def owner_of(array: GpuArray) -> object:
    """Return what was passed to `lent` for the array's memory, or None."""
    return getattr(array.data.mem, "owner", None)


def _keep(owner: object, device: int, stream: Stream) -> None:
    with on_device(device):
        _kept[record(stream)] = owner


def release_kept() -> None:
    """Return memory from `lent_until_idle` that no array and no queued work uses any more."""
    for event in filter(has_fired, list(_kept)):
        _kept.pop(event, None)


@functools.lru_cache(1 << 14)  # Allocators hand out the same addresses in each training step.
def view_at(
    address: int, device: int, dtype: np.dtype[Any], shape: tuple[int, ...], steps: tuple[int, ...]
) -> GpuArray:
    """Return an array that keeps no memory alive. `steps` are its strides in elements."""
    strides = tuple(step * dtype.itemsize for step in steps)
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    memory = cupy.cuda.UnownedMemory(address, max(0, last + dtype.itemsize), None, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def from_host(array: NDArray[Any]) -> GpuArray:
    return cupy.asarray(array)


def long_lived(array: NDArray[Any]) -> GpuArray:
    """Copy a small array to the GPU. CuPy's main pool might split a huge free block for it."""
    if current_allocator() != cupy.get_default_memory_pool().malloc:
        return from_host(array)
    with allocating_with(_small_pool().malloc):
        return from_host(array)


@functools.cache
def _small_pool() -> Any:
    return cupy.cuda.MemoryPool()


def pinned(size: int) -> NDArray[Any]:
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size, 1)), np.uint8, size)


def copying(target: int, source: int, size: int, stream: Stream) -> list[Step]:
    """Return the steps of a copy between any two addresses in device or pinned memory."""
    if not size or target == source:
        return []
    runtime = cupy.cuda.runtime
    arguments = target, source, size, runtime.memcpyDefault, stream.ptr
    return [functools.partial(runtime.memcpyAsync, *arguments)]


def new_stream() -> Stream:
    """Return a stream that the default stream does not implicitly wait for."""
    return cupy.cuda.Stream(non_blocking=True)


def current_stream() -> Stream:
    """Return the current stream, in a form that other threads can use too."""
    stream = cupy.cuda.get_current_stream()
    # The null stream is ordered with every thread's default stream, both ways.
    return cupy.cuda.Stream.null if stream.ptr == cupy.cuda.runtime.streamPerThread else stream


@contextmanager
def on_stream(device: int, handle: int, allocator: Allocator | None = None) -> Iterator[None]:
    """Make another framework's stream the current one, and its allocator if it has one."""
    with on_device(device):
        before = cupy.cuda.get_current_stream()
        try:
            with external_stream(handle), allocating_with(allocator) if allocator else _STAYING:
                yield
        finally:
            before.use()  # Leaving a stream's block forgets a choice that was made with `use`.


@functools.lru_cache(256)
def external_stream(handle: int) -> Stream:
    if handle == 0:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 deprecates ExternalStream.
        return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cupy.cuda.ExternalStream(handle)


def tolerate_captures() -> None:
    """Let this thread use CUDA while another captures a graph, which by default it would void."""
    if status := _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED))):
        raise cupy.cuda.driver.CUDADriverError(status)


def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")  # CuPy has no binding for the call above.


def new_event() -> Event:
    return cupy.cuda.Event(disable_timing=True)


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
    kernel = cupy.RawKernel(source.read_text(), name)
    kernel.compile()  # Compiling runs Python code, which a Step must not.
    return kernel


def launching(source: Path, name: str, blocks: int, *arguments: int) -> Step:
    """The step runs a kernel on the current stream. Each argument is an address or a count."""
    words = tuple(map(np.uint64, arguments))
    return functools.partial(_kernel(source, name), (blocks,), (_THREADS,), words)
