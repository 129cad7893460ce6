"""cupy.ndarray, as NumPy operations that are queued on the current stream."""

import ctypes
import math
import os
from types import SimpleNamespace

import cupy
import numpy as np

from . import memory, streams


def _map(function, value):
    if isinstance(value, ndarray):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(_map(function, each) for each in value)
    return value


def _run(function, arguments, options):
    with np.errstate(all="ignore"):
        return function(*arguments, **options)


def _enqueue(function, *arguments):
    """Queue a call on the arrays' memory. As on a real device, that keeps none of them alive."""
    uses = []
    _map(lambda array: uses.append(array._usage), arguments)
    hosts = _map(lambda array: array._host, arguments)
    streams.enqueue(lambda: _run(function, hosts, {}), uses)


def queued(function):
    """A NumPy function as one that returns a new device array at once, and fills it later."""

    def call(*arguments, **options):
        if any(isinstance(each, np.ndarray) for each in arguments):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        zeros = _map(lambda array: np.zeros_like(array._host), arguments)
        sample = np.asarray(_run(function, zeros, options))
        result = empty(sample.shape, sample.dtype, "F" if sample.flags.fnc else "C")
        _enqueue(
            lambda out, *hosts: np.copyto(out, function(*hosts, **options)), result, *arguments
        )
        return result

    return call


def _has_arrays(key):
    return any(isinstance(k, ndarray | np.ndarray) for k in (key if type(key) is tuple else [key]))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        dtype = np.dtype(dtype)
        self._pointer = memptr or cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
        buffer = memory.at(self._pointer.ptr, self._pointer.mem.size)
        self._host = np.ndarray(shape, dtype, buffer, strides=strides, order=order)
        self._usage = memory.region_at(self._pointer.ptr)

    def _view(self, host):
        view = object.__new__(ndarray)
        view._pointer, view._usage, view._host = self._pointer, self._usage, host
        return view

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    flags = property(lambda self: self._host.flags)
    T = property(lambda self: self._view(self._host.T))

    @property
    def data(self):
        address = self._host.ctypes.data if self.size else 0
        return SimpleNamespace(
            ptr=address, device_id=self._pointer.device_id, mem=self._pointer.mem
        )

    def get(self):
        streams.get_current_stream().synchronize()
        return self._host.copy()

    def tolist(self):
        return self.get().tolist()

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if not copy and dtype == self.dtype and (order == "K" or self._host.flags.c_contiguous):
            return self
        return queued(np.ndarray.astype)(self, dtype, order)

    def copy(self):
        return queued(np.ndarray.copy)(self)

    def reshape(self, *shape):
        whole = self if self.flags.c_contiguous else self.copy()
        return whole._view(whole._host.reshape(*shape))

    def ravel(self):
        return self.reshape(-1)

    def all(self):
        return queued(np.all)(self)

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return queued(np.sum)(self, axis, keepdims=keepdims)

    def max(self, axis=None, out=None, keepdims=False):
        return queued(np.max)(self, axis, keepdims=keepdims)

    def argmax(self, axis=None):
        return queued(np.argmax)(self, axis)

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        if _has_arrays(key):
            return queued(lambda host, keys: host[keys[0]])(self, [key])
        keys = key if type(key) is tuple else (key,)
        return self._view(self._host[keys if ... in keys else (*keys, ...)])

    def __setitem__(self, key, value):
        assert not isinstance(value, np.ndarray)
        _enqueue(np.ndarray.__setitem__, self, key, value)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        result = queued(getattr(ufunc, method))(*inputs, **options)
        if out is None:
            return result
        assert np.can_cast(result.dtype, out[0].dtype, "same_kind") or out[0].dtype.kind == "V"
        out[0][...] = result
        return out[0]

    def __array_function__(self, function, types, arguments, options):
        return queued(function)(*arguments, **options)

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream=None):
        streams.stream_at(stream).wait_event(streams.get_current_stream().record(streams.Event()))
        return self._view(self._host)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape if isinstance(shape, tuple) else (shape,), dtype, order=order)


class _Borrowed(memory.Usage):
    """A framework may reuse its memory, on its own stream, once our last view of it has gone."""

    def __init__(self, host, stream):
        super().__init__()
        self._host, self._stream = host, stream

    def __del__(self):
        self.check_free(self._stream)


def over(host, device, stream):
    """For memory that another framework owns, and uses on this stream."""
    array, borrowed = object.__new__(ndarray), _Borrowed(host, stream)
    array._pointer = SimpleNamespace(device_id=device, mem=borrowed)
    array._host, array._usage = host, memory.region_at(host.ctypes.data) or borrowed
    if array._usage is not borrowed:  # Queued work must not keep it from its pool.
        whole = array._usage.bytes
        offset = host.ctypes.data - whole.ctypes.data
        array._host = np.ndarray(host.shape, host.dtype, whole, offset, host.strides)
    return array


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a
    host = np.array(a, dtype)
    array = queued(lambda: host)()
    array._usage.upload = host
    return array


def from_dlpack(array):
    before = streams.getDevice()
    streams.setDevice(array.__dlpack_device__()[1])
    try:
        return array.__dlpack__(stream=streams.get_current_stream().ptr or 1)
    finally:
        streams.setDevice(before)  # as CuPy does, which opens a context there


launches = []  # the names of the kernels launched


class RawKernel:
    def __init__(self, code, name):
        assert f'extern "C" __global__ void {name}(' in code
        library = ctypes.CDLL(os.path.join(os.environ["DOUBLE_BUILD"], "kernels.so"))
        self._name, self._function = name, getattr(library, f"run_{name}")

    def compile(self):
        pass

    def __call__(self, grid, block, args):
        assert all(type(each) is np.uint64 for each in args)
        (blocks,), (threads,), words = grid, block, [ctypes.c_uint64(int(each)) for each in args]
        assert blocks > 0
        assert 0 < threads <= 1024
        launches.append(self._name)
        uses = map(memory.region_at, self._addresses(*map(int, args)))
        streams.enqueue(lambda: self._function(blocks, threads, *words), uses)

    def _addresses(self, first, count, total=None):
        if self._name == "checksum":
            return [first, total]
        table = memory.region_at(first)
        rows = table.upload[(first - table.start) // table.upload.strides[0] :][:count]
        return [first, *rows[:, :2].ravel().tolist()]
