"""Device and pinned memory, from pools. It is poisoned when handed out, and its ends are fenced."""

import bisect
import ctypes
import traceback
from collections import defaultdict

import cupy
import numpy as np

from . import streams

_POISON, _FENCE, _FENCE_BYTES = 0x7B, 0x5A, 256
_MOST_FREE_BYTES = 128 << 20

shared_with_framework = False  # then any other address is taken for a tensor's

_starts, _regions = [], {}


class Usage:
    """The latest task of each stream that touches some memory."""

    def __init__(self):
        self.uses = {}

    def used_by(self, progress):
        self.uses[progress] = progress.queued

    def check_free(self, stream):
        """Its owner may now reuse the memory on this stream, or at once if that is None."""
        if not streams.is_ordered(self.uses, stream):
            streams.faults.append("memory was freed while a stream may still use it")
            print(streams.faults[-1], *traceback.format_stack(limit=8), sep="\n", flush=True)


class _Region(Usage):
    def __init__(self, size, device):
        super().__init__()
        self.whole = np.full(size + 3 * _FENCE_BYTES, _FENCE, np.uint8)
        self.skipped = _FENCE_BYTES + -self.whole.ctypes.data % _FENCE_BYTES
        self.start = self.whole.ctypes.data + self.skipped
        self.bytes = self.whole[self.skipped :][:size]
        self.device, self.live = device, False
        self.upload = None  # This is what `asarray` has queued for it, if anything.
        bisect.insort(_starts, self.start)
        _regions[self.start] = self

    def used_by(self, progress):
        assert self.live, "memory was used after it was freed"
        super().used_by(progress)

    def poison(self):
        self.bytes[:] = _POISON

    def check_fences(self):
        fences = np.r_[self.whole[: self.skipped], self.whole[self.skipped + len(self.bytes) :]]
        if (fences != _FENCE).any():
            streams.faults.append("memory was written out of bounds")


class Pool:
    """As in CuPy and PyTorch, freed memory goes to the next request on the same stream."""

    def __init__(self):
        self._free = defaultdict(list)
        self._used_bytes = self._free_bytes = self.requests = 0

    def used_bytes(self):
        return self._used_bytes

    def malloc(self, size):
        block = Block(self, size, streams.open_context(), streams.get_current_stream())
        memory = cupy.cuda.UnownedMemory(block.region.start, size, block, block.region.device)
        return cupy.cuda.MemoryPointer(memory, 0)

    def take(self, size, device, stream):
        with streams.lock:
            self.requests += 1
            if self._free_bytes > _MOST_FREE_BYTES:
                self._trim()
            self._used_bytes += size
            if free := self._free[size, device, stream]:
                self._free_bytes -= size
                return free.pop()
            return _Region(size, device)

    def give(self, region, stream):
        with streams.lock:
            region.live, region.upload, size = False, None, len(region.bytes)
            region.check_free(stream)
            region.check_fences()
            self._free[size, region.device, stream].append(region)
            self._used_bytes, self._free_bytes = self._used_bytes - size, self._free_bytes + size

    def _trim(self):
        for free in list(self._free.values()):
            for region in list(free):
                if all(count <= progress.run for progress, count in region.uses.items()):
                    free.remove(region)
                    region.check_fences()
                    self._free_bytes -= len(region.bytes)
                    del _starts[bisect.bisect_left(_starts, region.start)], _regions[region.start]


cupys_pool, frameworks_pool, _pinned_pool = Pool(), Pool(), Pool()


class Block:
    """The owner of some memory. `device` and `stream` are None if that is pinned."""

    def __init__(self, pool, size, device, stream):
        self.region = region = pool.take(size, device, stream)
        self._pool, self._stream, region.live = pool, stream, True
        if stream:  # The stream's earlier work may still be writing it.
            stream._enqueue(region.poison, uses=[region])
        else:
            region.poison()

    def __del__(self):
        if np is not None and streams is not None:  # unless the interpreter is ending
            self._pool.give(self.region, self._stream)

    def as_buffer(self):
        buffer = (ctypes.c_byte * len(self.region.bytes)).from_address(self.region.start)
        buffer.owner = self
        return buffer


def region_at(address):
    """Return None for memory that no pool owns."""
    with streams.lock:
        region = _regions[_starts[bisect.bisect_right(_starts, address) - 1]] if _starts else None
    return region if region and 0 <= address - region.start <= len(region.bytes) else None


def at(address, size, on_device=True):
    """The bytes at a raw address, which nothing keeps alive."""
    region = region_at(address)
    if region is None:
        assert shared_with_framework or not size, "out of bounds, or in pageable memory"
        return np.frombuffer((ctypes.c_byte * size).from_address(address or 8), np.uint8)
    offset = address - region.start
    assert offset + size <= len(region.bytes), "out of bounds"
    assert region.device is not None or not on_device, "not device memory"
    return region.bytes[offset : offset + size]


def alloc_pinned_memory(size):
    streams.open_context()
    return Block(_pinned_pool, size, None, None).as_buffer()


def memcpyAsync(dst, src, size, kind, stream):
    assert kind == 4, "only cudaMemcpyDefault is modelled"
    streams.stream_at(stream)._enqueue(
        lambda: np.copyto(at(dst, size, False), at(src, size, False)),
        uses=[region_at(dst), region_at(src)],
    )
