"""Rank 0 says where the meeting is through torch's store, if that has taken MASTER_PORT."""

import os
import socket
import sys
from typing import Any

from ringreduce.core.bootstrap.tcp.addresses import machine
from ringreduce.core.errors import RingReduceError
from ringreduce.core.process.invitation import Invitation

_KEY = "ringreduce/meeting"


class Noticeboard:
    """A notice outlives a restart of the job, so the one that a rank reads may be out of date."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def post(self, notice: str) -> None:
        self._store.set(_KEY, notice)

    def read(self) -> str | None:
        # Waiting in `get` could not be interrupted.
        return self._store.get(_KEY).decode() if self._store.check([_KEY]) else None


def invitation_from(store: Any, rank: int, size: int) -> Invitation:
    """Use this for ranks that know each other only through the store, as from mp.spawn."""
    store.set(f"{_KEY}/{rank}", machine())
    machines = {store.get(f"{_KEY}/{other}") for other in range(size)}
    inner = store
    while hasattr(inner, "underlying_store"):
        inner = inner.underlying_store
    host = getattr(inner, "host", None) or socket.gethostname()
    return Invitation(rank, size, host, 0, len(machines) == 1, False, store)


def noticeboard_of(invited: Invitation) -> Noticeboard | None:
    if invited.store:
        return Noticeboard(invited.store)
    if invited.by_ringrun:
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        try:
            from torch.distributed import TCPStore  # type: ignore[attr-defined]

            return Noticeboard(TCPStore(invited.host, invited.port))
        except (ImportError, RuntimeError) as error:
            raise RingReduceError(
                f"rank {invited.rank} cannot use torchrun's store at {invited.host} port "
                f"{invited.port} ({error}). Check that this Python has PyTorch, and that the host "
                "can be reached."
            ) from error
    torchs = sys.modules.get("torch.distributed")
    is_running = torchs and torchs.is_available() and torchs.is_initialized()
    if torchs and is_running and torchs.get_world_size() == invited.size:
        return Noticeboard(torchs.group.WORLD.get_group_store())
    return None
