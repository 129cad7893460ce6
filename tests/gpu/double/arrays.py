"""cupy.ndarray, as NumPy operations that are queued on the current stream."""

import ctypes
import math
import os
from types import SimpleNamespace

import numpy as np

from . import memory, streams


def _map(function, value):
    if isinstance(value, ndarray):
        return function(value._host)
    if isinstance(value, list | tuple):
        return type(value)(_map(function, each) for each in value)
    return value


def _run(function, arguments, options, on=lambda host: host):
    with np.errstate(all="ignore"):
        return function(*_map(on, arguments), **options)


def _as_queued(value):
    """A pool reuses memory in its own stream's order, but another framework's frees it at once."""
    if isinstance(value, list | tuple):
        return type(value)(map(_as_queued, value))
    return ndarray(None, value._host) if getattr(value, "_borrowed", False) else value


def queued(function):
    """A NumPy function as one that returns a new device array at once, and fills it later."""

    def call(*arguments, **options):
        if any(isinstance(each, np.ndarray) for each in arguments):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        sample = np.asarray(_run(function, arguments, options, on=np.zeros_like))
        result = empty(sample.shape, sample.dtype, "F" if sample.flags.fnc else "C")
        arguments = _as_queued(arguments)
        streams.enqueue(lambda: np.copyto(result._host, _run(function, arguments, options)))
        return result

    return call


def _has_arrays(key):
    return any(isinstance(k, ndarray | np.ndarray) for k in (key if type(key) is tuple else [key]))


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, block, host, borrowed=False):
        self._block, self._host, self._borrowed = block, host, borrowed

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    T = property(lambda self: ndarray(self._block, self._host.T))

    @property
    def data(self):
        address = self._host.ctypes.data if self.size else 0
        return SimpleNamespace(ptr=address, device_id=self._block.region.device)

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
        return ndarray(self._block, self._host[keys if ... in keys else (*keys, ...)])

    def __setitem__(self, key, value):
        assert not isinstance(value, np.ndarray)
        arguments = _as_queued((self, key, value))
        streams.enqueue(lambda: _run(np.ndarray.__setitem__, arguments, {}))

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
        return ndarray(self._block, self._host, borrowed=True)


def empty(shape, dtype=float, order="C"):
    dtype, shape = np.dtype(dtype), shape if isinstance(shape, tuple) else (shape,)
    block = memory.Block(math.prod(shape) * dtype.itemsize, streams.open_context())
    return ndarray(block, np.ndarray(shape, dtype, block.region.bytes, order=order))


def over(host, device):
    """For memory that another framework owns."""
    return ndarray(SimpleNamespace(region=SimpleNamespace(device=device)), host)


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a
    host = np.array(a, dtype)
    return queued(lambda: host)()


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

    def __call__(self, grid, block, args):
        assert all(type(each) is np.uint64 for each in args)
        (blocks,), (threads,), words = grid, block, [ctypes.c_uint64(int(each)) for each in args]
        assert blocks > 0
        assert 0 < threads <= 1024

        def run():
            if args[1]:
                memory.at(int(args[0]), 1)
            self._function(blocks, threads, *words)

        launches.append(self._name)
        streams.enqueue(run)
