"""What the stand-in libnccl.so.2 does. Ranks exchange files, and compare every call.

It keeps the traits of NCCL that matter to a caller: starting and destroying a communicator wait
for the other ranks, an average multiplies by 1/N in the data's type, every addition rounds, Min and
Max drop a NaN, and an abort lets every rank's calls end with no result.
"""

import ctypes
import functools
import itertools
import os
import pickle
import tempfile
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

from . import memory, streams

# As in nccl.h.
_TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
SUM, _PRODUCT, _MAX, _MIN, AVERAGE = range(5)
_INVALID_USAGE, REMOTE_ERROR = 5, 6
_UFUNCS = {SUM: np.add, _PRODUCT: np.multiply, _MAX: np.fmax, _MIN: np.fmin, AVERAGE: np.add}

calls = []  # each transfer's name, count, dtype, two addresses, and op or root
callers = []  # the thread and the stream of each call or group of calls
communicators = {}  # by handle, those that are open
aborted = []
# For tests to set.
async_error = 0
link_is_cut = False
calls_block = False

_handles = itertools.count(1)
_group = threading.local()
_calling = threading.Lock()
_latest = {}


class _Communicator:
    def __init__(self, folder, size, rank):
        self.folder, self.size, self.rank = folder, size, rank
        self.device = streams.open_context()
        self._numbers = Counter()

    def number(self, *key):
        self._numbers[key] += 1
        return self._numbers[key]

    def write(self, name, value):
        (self.folder / f"{name}.new").write_bytes(pickle.dumps(value))
        (self.folder / f"{name}.new").rename(self.folder / name)

    def until(self, condition):
        while not (aborted := (self.folder / "aborted").exists()):
            if not link_is_cut and condition():
                break
            yield
        return not aborted

    def exchange(self, number, call, data=None):
        """Returns every rank's data, or None if aborted."""
        self.write(f"{number}-{self.rank}", (call, data))
        files = [self.folder / f"{number}-{rank}" for rank in range(self.size)]
        if not (yield from self.until(lambda: all(map(Path.exists, files)))):
            return None
        theirs, everyone = zip(*(pickle.loads(file.read_bytes()) for file in files), strict=True)
        assert set(theirs) == {call}, f"NCCL call {number} differs between ranks: {theirs}"
        (self.folder / f"{number - 1}-{self.rank}").unlink(missing_ok=True)
        return everyone

    def meet(self, call, data=None):
        steps = self.exchange(self.number(), call, data)
        try:
            while True:
                next(steps)
                time.sleep(1e-3)
        except StopIteration as end:
            return end.value


def _open(handle):
    comm = communicators[handle]
    assert comm.device == streams.getDevice()
    return comm


def _queue(stream, steps, *addresses):
    """NCCL is not safe for threads, and communicators deadlock unless their calls are ordered."""
    global _latest
    assert _calling.acquire(blocking=False), "two threads called NCCL at once"
    try:
        while calls_block:
            time.sleep(0.01)
        if getattr(_group, "steps", None) is not None:
            _group.steps.append((stream, steps, addresses))
            return
        stream = streams.stream_at(stream)
        assert streams.is_ordered(_latest, stream), "this call may overtake the one before"
        stream._enqueue(steps, uses=map(memory.region_at, addresses))
        _latest = {stream.progress: stream.progress.queued}
        callers.append((threading.current_thread(), stream))
    finally:
        _calling.release()


def _array(address, count, datatype):
    dtype = np.dtype(_TYPES[datatype])
    assert address % dtype.itemsize == 0
    return memory.at(address, count * dtype.itemsize).view(dtype)


def _collective(name, send, receive, count, datatype, argument, handle, stream, sent, combine):
    comm = _open(handle)
    number = comm.number()
    calls.append((name, count, np.dtype(_TYPES[datatype]).name, send, receive, argument))

    def steps():
        own = _array(send, sent, datatype).copy() if sent else None
        if everyone := (yield from comm.exchange(number, (name, count, datatype, argument), own)):
            with np.errstate(all="ignore"):
                result = combine(everyone)
            _array(receive, len(result), datatype)[:] = result

    _queue(stream, steps(), send, receive)


def _reduced(everyone, op):
    dtype = everyone[0].dtype
    if op == AVERAGE:
        assert dtype.kind not in "iu"
        everyone = [each * np.array(1 / len(everyone)).astype(dtype) for each in everyone]
    return functools.reduce(_UFUNCS[op], everyone)


def _check_in_place(whole, share, count, datatype, comm):
    size = count * np.dtype(_TYPES[datatype]).itemsize
    assert share == whole + comm.rank * size or not whole - size < share < whole + comm.size * size


def ncclAllReduce(send, receive, count, datatype, op, comm, stream):
    arguments = send, receive, count, datatype, op, comm, stream
    _collective("allReduce", *arguments, count, lambda everyone: _reduced(everyone, op))


def ncclReduceScatter(send, receive, count, datatype, op, comm, stream):
    size, rank = communicators[comm].size, communicators[comm].rank
    _check_in_place(send, receive, count, datatype, communicators[comm])
    arguments = send, receive, count, datatype, op, comm, stream
    _collective(
        "reduceScatter",
        *arguments,
        size * count,
        lambda all: _reduced(all, op)[rank * count :][:count],
    )


def ncclBroadcast(send, receive, count, datatype, root, comm, stream):
    sent = count if root == communicators[comm].rank else 0
    arguments = send, receive, count, datatype, root, comm, stream
    _collective("broadcast", *arguments, sent, lambda everyone: everyone[root])


def ncclAllGather(send, receive, count, datatype, comm, stream):
    _check_in_place(receive, send, count, datatype, communicators[comm])
    _collective("allGather", send, receive, count, datatype, 0, comm, stream, count, np.concatenate)


def ncclSend(send, count, datatype, peer, handle, stream):
    comm = _open(handle)
    name = f"from-{comm.rank}-to-{peer}-{comm.number('to', peer)}"

    def steps():
        comm.write(name, _array(send, count, datatype))
        yield from comm.until(lambda: not (comm.folder / name).exists())

    _queue(stream, steps(), send)


def ncclRecv(receive, count, datatype, peer, handle, stream):
    comm = _open(handle)
    file = comm.folder / f"from-{peer}-to-{comm.rank}-{comm.number('from', peer)}"

    def steps():
        if (yield from comm.until(file.exists)):
            data, target = pickle.loads(file.read_bytes()), _array(receive, count, datatype)
            assert (data.shape, data.dtype) == (target.shape, target.dtype)
            target[:] = data
            file.unlink()

    _queue(stream, steps(), receive)


def ncclGroupStart():
    _group.steps = []


def ncclGroupEnd():
    queued, _group.steps = _group.steps, None

    def together(running):
        collectives = [each for each in running if each.__qualname__.startswith("_collective")]
        for steps in collectives:
            yield from steps
        while running := [steps for steps in running if next(steps, "ended") != "ended"]:
            yield

    if queued:
        (stream,) = {stream for stream, *_ in queued}
        addresses = [address for *_, each in queued for address in each]
        _queue(stream, together([steps for _, steps, _ in queued]), *addresses)


def ncclGetVersion(version):
    ctypes.c_int.from_address(version).value = 22809


def ncclGetUniqueId(unique_id):
    folder = tempfile.mkdtemp(dir=os.environ["DOUBLE_BUILD"])
    name = os.path.basename(folder).encode() + b"\0\xff\x80"  # a real id has such bytes too
    ctypes.memmove(unique_id, name.ljust(128, b"\0"), 128)


def ncclCommInitRank(handle, size, unique_id, rank):
    name, rest = ctypes.string_at(unique_id, 128).split(b"\0", 1)
    assert rest.startswith(b"\xff\x80")
    comm = _Communicator(Path(os.environ["DOUBLE_BUILD"], name.decode()), size, rank)
    gpus = comm.meet(("init", size), (os.environ.get("NCCL_HOSTID"), comm.device))
    assert len(set(gpus)) == size, "Duplicate GPU detected"
    number = ctypes.c_uint64.from_address(handle).value = next(_handles)
    communicators[number] = comm


def ncclCommDestroy(handle):
    _open(handle).meet("destroy")
    del communicators[handle]


def ncclCommAbort(handle):
    (_open(handle).folder / "aborted").touch()
    aborted.append(communicators.pop(handle))


def ncclCommGetAsyncError(handle, error):
    _open(handle)
    ctypes.c_int.from_address(error).value = async_error


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int)
def _handle(name, arguments, count):
    try:
        globals()[name.decode()](*arguments[:count])
    except Exception:
        traceback.print_exc()
        return _INVALID_USAGE
    return 0


def load():
    """CuPy's binding then finds this library by its soname."""
    ctypes.CDLL(os.path.join(os.environ["DOUBLE_BUILD"], "libnccl.so.2")).set_handler(_handle)
