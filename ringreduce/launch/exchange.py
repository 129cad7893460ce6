"""Sends a call to a job's ranks, and takes their results. rank/worker.py is the other end."""

import base64
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cloudpickle

from ringreduce.launch.errors import LaunchError, RankTraceback
from ringreduce.launch.rank import protocol
from ringreduce.launch.supervise.supervisor import Outcome


class CallExchange:
    """Hosts need not share files: the call goes out on stdin, and results come back as reports."""

    def __init__(self, call: bytes = b"", chunk_bytes: int = 0) -> None:
        self._chunk_bytes = chunk_bytes
        self._unsent = memoryview(call)
        self.results: dict[int, bytes] = {}
        self._errors: dict[int | None, tuple[str, bytes]] = {}

    def on_report(self, rank: int, line: bytes) -> bytes:
        word, _, text = line.partition(b" ")
        if word == protocol.WANTS_MORE:
            chunk = self._unsent[: self._chunk_bytes]
            self._unsent = self._unsent[len(chunk) :]
            return b"%d\n%b" % (len(chunk), bytes(chunk))
        if word == protocol.RETURNED:
            self.results[rank] = base64.b64decode(text)
        elif word == protocol.RAISED:
            self._errors[rank] = pickle.loads(base64.b64decode(text))
        return b""

    def results_of(self, ranks: Sequence[int], outcome: Outcome) -> list[Any]:
        """If the job has failed, raise the first rank's exception."""
        if outcome.failed_rank in self._errors:
            where, pickled = self._errors[outcome.failed_rank]
            try:
                error = pickle.loads(pickled)
            except Exception:
                error = LaunchError(outcome.explanation)
            raise error from RankTraceback(where)
        if outcome.status:
            raise LaunchError(outcome.explanation)
        if silent := sorted(set(ranks) - set(self.results)):
            raise LaunchError(f"rank {silent[0]} exited before its function returned")
        return [pickle.loads(self.results.pop(rank)) for rank in ranks]


def pickled_call(func: Any, args: Iterable[Any], kwargs: Mapping[str, Any] | None) -> bytes:
    if not callable(func):
        raise TypeError(f"func must be a function, not {func!r}")
    call = func, tuple(args), dict(kwargs or {})
    try:
        return bytes(cloudpickle.dumps(call))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"the function or its arguments cannot be pickled ({error}). Make such objects inside "
            "the function."
        ) from error
