"""Devices, streams and events. Queued work runs only when something needs it to have run.

Each task also knows which others it is ordered after, however they happened to run.
"""

import itertools
import os
import threading
import time
import traceback
import weakref
from collections import deque

import cupy

DEVICES = int(os.environ.get("DOUBLE_GPUS", "8"))
# An event that is only ever polled must fire in the end: it does from this query on.
PATIENCE = int(os.environ.get("DOUBLE_PATIENCE", "3"))
NOT_READY, LAUNCH_FAILURE = 600, 719
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION = 900, 901, 905
GLOBAL, RELAXED = 0, 2  # capture modes

contexts = set()  # the devices on which this process has opened one
faults = []  # what a real device would have answered with wrong data or a crash

lock = threading.RLock()
_handles = itertools.count(100)
_by_handle = weakref.WeakValueDictionary()
_captures = {}  # by stream


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.has_context, self.streams = 0, False, []
        self.capture_mode = GLOBAL


_thread = _ThreadState()


def getDeviceCount():
    return DEVICES


def getDevice():
    return _thread.device


def setDevice(device):
    assert 0 <= device < DEVICES
    _thread.device = device
    open_context()


def open_context():
    _thread.has_context = True
    contexts.add(_thread.device)
    return _thread.device


def ctxGetCurrent():
    return _thread.has_context * (1 + _thread.device)


def getDeviceProperties(device):
    return {"name": b"Double"}


def deviceCanAccessPeer(device, peerDevice):
    return int(device // 2 == peerDevice // 2)


def deviceGetPCIBusId(device):
    return f"0000:{device:02X}:00.0"


def cuThreadExchangeStreamCaptureMode(mode):
    mode._obj.value, _thread.capture_mode = _thread.capture_mode, mode._obj.value
    return 0


class _Capture:
    def __init__(self, mode):
        self.mode, self.thread, self.is_void = mode, threading.current_thread(), False


def voids_a_capture():
    """Call this for what CUDA calls unsafe during a capture: a query, a wait or an allocation."""
    voided = [each for each in list(_captures.values()) if each.mode == GLOBAL]
    for capture in voided if _thread.capture_mode != RELAXED else []:
        capture.is_void = True
    return bool(voided) and _thread.capture_mode != RELAXED


class Progress:
    """How many tasks a stream has been given, has run, and is known by the host to have run."""

    queued = run = known = 0


def _merged(*clocks):
    """A clock says, by each stream's Progress, how many of its tasks come first."""
    merged = {}
    for clock in clocks:
        for progress, count in clock.items():
            if count > max(progress.known, merged.get(progress, 0)):
                merged[progress] = count
    return merged


def is_ordered(uses, stream):
    """Have these tasks ended before all that the stream, if any, is given from now on?"""
    with lock:
        clock = stream.clock if stream else {}
        return all(count <= max(each.known, clock.get(each, 0)) for each, count in uses.items())


class Task:
    """`steps` is a function, or a generator that yields while it waits for other ranks."""

    def __init__(self, stream, steps, after):
        self.stream, self.steps, self.after, self.done = stream, steps, after, False
        stream.progress.queued += 1
        own = {stream.progress: stream.progress.queued}
        self.clock = stream.clock = _merged(stream.clock, own, *(each.clock for each in after))

    def seen_to_end(self):
        with lock:
            for progress, count in self.clock.items():
                progress.known = max(progress.known, count)

    def advance(self):
        """Run just what this depends on, as far as that can go now. Has it ended?"""
        with lock:
            if self.done:
                return True
            # Other streams go first, ahead of any work here that they have not waited for.
            queue = list(self.stream.queue)
            if not all(e.advance() for task in queue[: queue.index(self) + 1] for e in task.after):
                return False
            while not self.done:
                head = self.stream.queue[0]
                if not head._step():
                    return False
                head.done, head.steps, head.after = True, None, ()
                self.stream.queue.popleft()
                self.stream.progress.run += 1
            return True

    def _step(self):
        try:
            if callable(self.steps):
                self.steps()
                return True
            return next(self.steps, "ended") == "ended"
        except Exception:
            faults.append(traceback.format_exc())
            traceback.print_exc()
            return True

    def run(self):
        while not self.advance():
            time.sleep(1e-4)
        if faults:
            raise cupy.cuda.runtime.CUDARuntimeError(LAUNCH_FAILURE)

    def finish(self):
        if voids_a_capture():
            raise cupy.cuda.runtime.CUDARuntimeError(CAPTURE_UNSUPPORTED)
        self.run()
        self.seen_to_end()


class Stream:
    null = None

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_handles)
        self._device = None if null else open_context()
        self._blocking = not non_blocking
        self.queue, self.progress, self.clock, self._last = deque(), Progress(), {}, None
        _by_handle[self.ptr] = self

    @classmethod
    def from_external(cls, obj):
        return stream_at(obj.__cuda_stream__()[1])

    def __enter__(self):
        assert self._device in (None, getDevice())
        _thread.streams.append(self)
        return self.use()

    def __exit__(self, *args):
        _thread.streams.pop()
        _thread.current = _thread.streams[-1] if _thread.streams else None

    def use(self):
        _thread.current = self
        return self

    def _enqueue(self, steps=lambda: None, after=(), uses=()):
        """`uses` are the regions of memory that the task reads or writes."""
        assert self._device in (None, open_context()), "the stream is another device's"
        if capture := _captures.get(self):
            capture.is_void |= bool(after) or capture.thread is not threading.current_thread()
            if after:
                raise cupy.cuda.runtime.CUDARuntimeError(CAPTURE_ISOLATION)
            steps = lambda: None  # noqa: E731
        with lock:
            # The null stream and the blocking streams wait for each other.
            others = list(_by_handle.values()) if self.ptr == 0 else [Stream.null] * self._blocking
            implied = [s._last for s in others if s._blocking and s is not self and s._last]
            task = self._last = Task(self, steps, [*after, *implied])
            self.queue.append(task)
            for region in filter(None, uses):
                region.used_by(self.progress)
            return task

    def record(self, event=None):
        event._task, event._queries = self._enqueue(), 0
        return event

    def wait_event(self, event):
        self._enqueue(after=[event._task])

    def synchronize(self):
        self._enqueue().finish()

    def begin_capture(self, mode=None):
        _captures[self] = _Capture(RELAXED if mode is None else mode)

    def end_capture(self):
        if _captures.pop(self).is_void:
            raise cupy.cuda.runtime.CUDARuntimeError(CAPTURE_INVALIDATED)

    def is_capturing(self):
        return self in _captures


Stream.null = Stream(null=True)


def get_current_stream():
    return getattr(_thread, "current", None) or Stream.null


def stream_at(handle):
    return _by_handle[0 if handle == 1 else handle]


def enqueue(steps, uses=()):
    return get_current_stream()._enqueue(steps, uses=uses)


class Event:
    def __init__(self, block=False, disable_timing=False):
        open_context()
        self.ptr = next(_handles)
        _by_event[self.ptr] = self

    def synchronize(self):
        self._task.finish()


_by_event = weakref.WeakValueDictionary()


def eventQuery(event):
    if voids_a_capture():
        return CAPTURE_UNSUPPORTED
    found = _by_event[event]
    found._queries += 1
    done = found._task.done or (found._queries >= PATIENCE and found._task.advance())
    if done:
        found._task.seen_to_end()
    return LAUNCH_FAILURE if faults else 0 if done else NOT_READY
