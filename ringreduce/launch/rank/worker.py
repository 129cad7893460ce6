"""What each rank of `ringreduce.run` runs."""

import base64
import contextlib
import io
import os
import pickle
import socket
import sys
import traceback
from typing import BinaryIO

import cloudpickle

from ringreduce.core.bootstrap.start import meet_everyone
from ringreduce.core.process.ending import deadline
from ringreduce.core.process.environment import report_pipe
from ringreduce.core.settings import read_settings
from ringreduce.job.lifecycle import shutdown
from ringreduce.launch.rank import protocol

_PIECE_BYTES = 16 << 20  # MPI cannot send 2 GiB at once.


def _report(pipe: BinaryIO, word: bytes, data: bytes = b"") -> None:
    pipe.writelines([word, b" ", base64.b64encode(data), b"\n"])
    pipe.flush()


def _read_call(pipe: BinaryIO) -> bytes:
    """Asks for one chunk at a time, each with its length before it, until one is empty."""
    chunks: list[bytes] = []
    while not chunks or chunks[-1]:
        _report(pipe, protocol.WANTS_MORE)
        chunks.append(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
    return b"".join(chunks)


def _receive_call(pipe: BinaryIO, rank: int) -> bytes:
    if protocol.HAS_OWN_CALL in sys.argv:
        sys.argv.remove(protocol.HAS_OWN_CALL)
        return sys.stdin.buffer.read()
    settings, pieces = read_settings(os.environ), list[bytes]()
    everyone = meet_everyone("run()", settings, shutdown)
    with (
        deadline("run()", settings),
        contextlib.closing(everyone.subgroup(range(everyone.size))) as ranks,
    ):
        call = io.BytesIO(_read_call(pipe) if rank == 0 else b"")
        while piece := ranks.allgather(call.read(_PIECE_BYTES))[0]:
            pieces.append(piece)
    return b"".join(pieces)


def main() -> None:
    descriptor, rank = report_pipe(), int(os.environ["HOROVOD_RANK"])
    assert descriptor is not None
    with open(descriptor, "wb") as pipe:
        try:
            path, call = pickle.loads(_receive_call(pipe, rank))
            sys.path[:] = path + [entry for entry in sys.path if entry not in path]
            func, args, kwargs = pickle.loads(call)
            del call
            _report(pipe, protocol.RETURNED, cloudpickle.dumps(func(*args, **kwargs)))
        except Exception as error:
            where = (
                f"from rank {rank} on {socket.gethostname()}:\n{traceback.format_exc().rstrip()}"
            )
            pickled = b""
            with contextlib.suppress(Exception):
                pickled = cloudpickle.dumps(error)
            _report(pipe, protocol.RAISED, pickle.dumps((where, pickled)))
            raise


if __name__ == "__main__":
    main()
