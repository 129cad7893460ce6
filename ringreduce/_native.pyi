import enum
from typing import Any, TypeAlias

import numpy as np

# Kind, op, root, detail, whether it was refused and whether it is on the GPU, and its tensors.
_Tensor: TypeAlias = tuple[str, tuple[int, ...]]  # dtype and shape
_Call: TypeAlias = tuple[int, int, int, str, bool, bool, tuple[_Tensor, ...]]

BAD_NAME: str
LONGEST_NAME: int

class Status(enum.Enum):
    PENDING = ...
    DONE = ...
    MISMATCH = ...
    RANK_LOST = ...
    FAILED = ...

class Ticket:
    """A submitted operation. Read why it failed only after its status has said so."""

    status: Status
    call: _Call
    name: str | None
    calls_by_rank: list[_Call]
    lost_ranks: list[int]
    failure: str
    gpu_token: int  # 0 where this rank has joined
    gpu_number: int  # 0 until it has matched
    row_offsets: list[list[int]]  # by tensor: where each source's rows start, then the total
    group: Any
    deliver: Any
    watch: Any
    def collect(self) -> Any:
        """The result, or None if it is pending or has failed. A GPU operation gives a Ticket."""
    def collect_if_plain(self) -> Any:
        """The same, but None also if there is a `deliver`."""

class Holdup:
    missing_ranks: list[int]
    open_calls: list[tuple[int, str | None, _Call]]
    lagging_ranks: list[int]
    silent_rank: int
    silent_rank_relays: bool
    silent_seconds: float
    stall_reports: int

class MpiCommunicator: ...

class Timeline:
    def open(self, fd: int, /) -> None: ...
    def start(self, rank: int, label: str, origin_ns: int, rounds: bool, /) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> int: ...

class Sequencer:
    def take(self, seconds: float, /) -> tuple[int, list[Ticket], bool] | None:
        """The next round's process set id and GPU operations, and whether it is the set's last."""
    def wake(self) -> None: ...
    def has_rounds(self) -> bool: ...
    def take_dropped(self) -> list[int]:
        """The tokens of operations that failed to match."""

class EngineOptions:
    def __init__(
        self,
        crowded: bool,
        timeline: Timeline,
        carries_timeline: bool,
        sequencer: Sequencer,
        set_id: int,
        /,
    ) -> None: ...

class SharedMemory:
    def __init__(self, fd: int, ranks: int, /) -> None:
        """Maps the file or, if `fd` is -1, private memory."""

class Engine:
    @staticmethod
    def over_shared_memory(
        memory: SharedMemory, rank: int, pids: list[int], options: EngineOptions, /
    ) -> Engine: ...
    @staticmethod
    def over_mpi(
        comm: MpiCommunicator,
        rank: int,
        leaders: list[int],
        packet_bytes: int,
        own_host: SharedMemory | None,
        options: EngineOptions,
        /,
    ) -> Engine: ...
    def submit(
        self,
        kind: int,
        arrays: Any,
        mode: int,
        name: Any,
        argument: Any,
        detail: str,
        group: Any,
        /,
    ) -> Any:
        """The result, or a Ticket, or None if it did not take the arguments."""
    def submit_on_gpu(
        self,
        kind: int,
        tensors: list[_Tensor],
        mode: int,
        name: str | None,
        argument: Any,
        detail: str,
        token: int,
        /,
    ) -> Ticket: ...
    def latest_on_gpu(self) -> Ticket | None: ...
    def on_gpu_start(self, ticket: Ticket, /) -> None: ...
    def on_gpu_end(self, ticket: Ticket, /) -> None: ...
    def on_gpu_failure(self) -> None: ...
    def gpu_failures(self) -> list[int]: ...
    def refuse(self, kind: int, name: str | None, reason: str, /) -> None: ...
    def wait(self, ticket: Ticket, seconds: float, /) -> bool: ...
    def map_array(self, fd: int, size: int, rank: int, /) -> np.ndarray[Any, np.dtype[Any]]:
        """This rank's bytes in a file with `stride_for(size)` for each."""
    def let_go(self, ticket: Ticket, /) -> None: ...
    def poll(self) -> None: ...
    def post(self, text: bytes, /) -> None: ...
    def listen(self, seconds: float, /) -> list[tuple[int, bytes]]:
        """The posts of one round, each after its sender; or none, in that time or ever again."""
    def has_ended(self) -> bool: ...
    def free_finished_names(self) -> None: ...
    def progress(self, ticket: Ticket, /) -> int: ...
    def holdup(self, ticket: Ticket, /) -> Holdup: ...
    def probe(self, reporting: bool, /) -> None: ...
    def abandon(self, reason: str, /) -> None: ...

class Watchdog:
    def __init__(
        self, warn_after: float, warning: str, fail_after: float, failure: str, /
    ) -> None: ...
    def cancel(self) -> None: ...

class CallGuard:
    def __init__(self, seconds: float, before: str, after: str, /) -> None: ...
    def enter(self, purpose: str, /) -> None: ...
    def leave(self) -> None: ...

def end_process(text: str, /) -> None: ...
def open_mpi_communicator(
    library: str, handle_bytes: int, byte_type: int, any_source: int, handle: int, /
) -> MpiCommunicator: ...
def read_process(pid: int, address: int, length: int, /) -> bytes: ...
def end_mpi_at_exit(world: MpiCommunicator, who: str, /) -> None: ...
def end_with_launcher(pidfd: int, files: list[str], /) -> None: ...
def report_failure_to(fd: int, /) -> None: ...
def abort_job_at_exit() -> None: ...
def shared_memory_bytes(size: int, /) -> int: ...
def stride_for(size: int, /) -> int: ...
def instruction_set() -> str: ...
def array_over(
    address: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    owner: object,
    /,
) -> np.ndarray[Any, np.dtype[Any]]: ...
def convert_floats(array: Any, dtype: np.dtype[Any], /) -> Any: ...
def can_send(dtype: np.dtype[Any], /) -> bool: ...
def can_reduce(dtype: np.dtype[Any], op: int, /) -> bool: ...
