"""Devices, streams and events. Queued work runs only when something needs it to have run."""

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

contexts = set()  # the devices on which this process has opened one
faults = []  # what a real device would have answered with wrong data or a crash

_lock = threading.RLock()
_handles = itertools.count(100)
_by_handle = weakref.WeakValueDictionary()


class _ThreadState(threading.local):
    def __init__(self):
        self.device, self.has_context, self.streams = 0, False, []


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


class Task:
    """`steps` is a function, or a generator that yields while it waits for other ranks."""

    def __init__(self, stream, steps, after):
        self.stream, self.steps, self.after, self.done = stream, steps, after, False

    def advance(self):
        """Run just what this depends on, as far as that can go now. Has it ended?"""
        with _lock:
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

    def finish(self):
        while not self.advance():
            time.sleep(1e-4)
        if faults:
            raise cupy.cuda.runtime.CUDARuntimeError(LAUNCH_FAILURE)


class Stream:
    null = None

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_handles)
        self._device = None if null else open_context()
        self._blocking = not non_blocking
        self._capturing = False
        self.queue = deque()
        _by_handle[self.ptr] = self

    @classmethod
    def from_external(cls, obj):
        return stream_at(obj.__cuda_stream__()[1])

    def __enter__(self):
        assert self._device in (None, getDevice())
        _thread.streams.append(self)
        return self

    def __exit__(self, *args):
        _thread.streams.pop()

    def _enqueue(self, steps=lambda: None, after=()):
        assert self._device in (None, open_context()), "the stream is another device's"
        with _lock:
            # The null stream and the blocking streams wait for each other.
            others = list(_by_handle.values()) if self.ptr == 0 else [Stream.null] * self._blocking
            implied = [s.queue[-1] for s in others if s._blocking and s is not self and s.queue]
            self.queue.append(Task(self, steps, [*after, *implied]))
            return self.queue[-1]

    def record(self, event=None):
        event._task, event._queries = self._enqueue(), 0
        return event

    def wait_event(self, event):
        self._enqueue(after=[event._task])

    def synchronize(self):
        self._enqueue().finish()

    def begin_capture(self):
        self._capturing = True

    def end_capture(self):
        self._capturing = False

    def is_capturing(self):
        return self._capturing


Stream.null = Stream(null=True)


def get_current_stream():
    return _thread.streams[-1] if _thread.streams else Stream.null


def stream_at(handle):
    return _by_handle[0 if handle == 1 else handle]


def enqueue(steps):
    return get_current_stream()._enqueue(steps)


class Event:
    def __init__(self, block=False, disable_timing=False):
        open_context()
        self.ptr = next(_handles)
        _by_event[self.ptr] = self

    def synchronize(self):
        self._task.finish()


_by_event = weakref.WeakValueDictionary()


def eventQuery(event):
    found = _by_event[event]
    found._queries += 1
    done = found._task.done or (found._queries >= PATIENCE and found._task.advance())
    return LAUNCH_FAILURE if faults else 0 if done else NOT_READY
