"""Helpers for the tests that run on every rank's GPU."""

import cupy
import numpy as np
import pytest

import on_device
import support
from support import SIZE

HAS_BFLOAT16 = int(cupy.__version__.split(".")[0]) >= 14
DTYPES = [
    dtype
    for dtype in support.DTYPES
    if dtype.char not in "gG" and (HAS_BFLOAT16 or dtype != support.bfloat16)
]
HALVES = [dtype for dtype in DTYPES if dtype in support.HALVES]
FLOATS = [dtype for dtype in DTYPES if dtype in support.FLOATS]
LARGE = (4 << 20) // 4 + 3  # float32 elements that are no longer fused

with_the_double = pytest.mark.skipif(on_device.REAL, reason="looks inside the double")
seeing_nccl = pytest.mark.skipif(
    on_device.REAL or on_device.ROUTE != "nccl" or SIZE == 1, reason="looks at the calls to NCCL"
)

gpu = cupy.asarray


def host(array):
    assert type(array) is cupy.ndarray
    return array.get()


def full(length, value, dtype=np.float32):
    return gpu(np.full(length, value, dtype))


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


class Foreign:
    """Another framework's tensor: it offers only DLPack, and has a stream of its own."""

    def __init__(self, values):
        self.stream = new_stream()
        with self.stream:
            self._array = gpu(np.zeros_like(values))
            self._late = gpu(values)
            on_device.keep_busy()
            self._array[...] = self._late

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream=None):
        with self.stream:
            return self._array.__dlpack__(stream=stream)

    def read(self):
        with self.stream:
            return self._array.get()

    def fill(self, value):
        with self.stream:
            self._array[...] = value
        self.stream.synchronize()
