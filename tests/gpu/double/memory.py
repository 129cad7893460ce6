"""Device and pinned memory. It is poisoned when new and when freed, and its ends are fenced."""

import bisect
import ctypes
import threading
from collections import deque

import numpy as np

from . import streams

_POISON, _FENCE, _FENCE_BYTES = 0x7B, 0x5A, 256
_QUARANTINE_BYTES = 128 << 20

shared_with_framework = False  # then any other address is taken for a tensor's

_lock = threading.RLock()
_starts, _regions = [], {}
_freed = deque()
_freed_bytes = 0


class _Region:
    def __init__(self, size, device):
        self.whole = np.full(size + 3 * _FENCE_BYTES, _FENCE, np.uint8)
        self.skipped = _FENCE_BYTES + -self.whole.ctypes.data % _FENCE_BYTES
        self.start = self.whole.ctypes.data + self.skipped
        self.bytes = self.whole[self.skipped :][:size]
        self.device, self.live = device, True
        self.poison()

    def poison(self):
        self.bytes[:] = _POISON

    def free(self):
        global _freed_bytes
        self.live = False
        self.poison()
        fences = np.r_[self.whole[: self.skipped], self.whole[self.skipped + len(self.bytes) :]]
        if (fences != _FENCE).any():
            streams.faults.append("memory was written out of bounds")
        _freed.append(self)
        _freed_bytes += len(self.whole)


class Block:
    """The owner of some memory. `device` is None if that is pinned."""

    def __init__(self, size, device):
        global _freed_bytes
        self.region = region = _Region(size, device)
        with _lock:
            bisect.insort(_starts, region.start)
            _regions[region.start] = region
            while _freed_bytes > _QUARANTINE_BYTES and _freed:
                oldest = _freed.popleft()
                _freed_bytes -= len(oldest.whole)
                del _starts[bisect.bisect_left(_starts, oldest.start)], _regions[oldest.start]
        if device is not None:
            # A pool hands out memory that the stream's earlier work may still be writing.
            streams.enqueue(region.poison)

    def __del__(self):
        if np is not None and streams is not None:  # unless the interpreter is ending
            self.region.free()


def at(address, size, on_device=True):
    """The bytes at a raw address, which nothing keeps alive."""
    with _lock:
        region = _regions[_starts[bisect.bisect_right(_starts, address) - 1]]
    offset = address - region.start
    if shared_with_framework and not 0 <= offset < len(region.whole) - region.skipped:
        return np.frombuffer((ctypes.c_byte * size).from_address(address), np.uint8)
    assert 0 <= offset <= len(region.bytes) - size, "out of bounds, or in pageable memory"
    assert region.live, "memory was used after it was freed"
    assert region.device is not None or not on_device, "not device memory"
    return region.bytes[offset : offset + size]


def alloc_pinned_memory(size):
    streams.open_context()
    block = Block(size, None)
    buffer = (ctypes.c_byte * size).from_address(block.region.start)
    buffer.owner = block
    return buffer


def memcpyAsync(dst, src, size, kind, stream):
    assert kind == 4, "only cudaMemcpyDefault is modelled"
    streams.stream_at(stream)._enqueue(
        lambda: np.copyto(at(dst, size, False), at(src, size, False))
    )
