"""Starts keepers as the tasks of a barrier stage. Each sends its records to the driver."""

import functools
import signal
import socket
import time
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from pyspark import InheritableThread

from ringreduce.launch.cluster.cluster import Cluster
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import unused_port
from ringreduce.launch.rank import protocol
from ringreduce.launch.rank.protocol import Record
from ringreduce.launch.request.hosts import Host
from ringreduce.launch.spawn.spawner import Spawner
from ringreduce.spark import task

_SECONDS_BEFORE_A_NOTICE = 20
_SECONDS_FOR_SPARK_TO_END = 5


class _Executors(Cluster):
    """Spark chooses the hosts, and they reach the driver as Spark's own traffic does."""

    @property
    def is_local(self) -> bool:
        return False


class SparkSpawner(Spawner):
    name = "Spark"

    def __init__(
        self,
        context: Any,
        ranks: int,
        start_timeout: float,
        call: bytes,
        variables: dict[str, str],
        executable: str | None,
        say: Callable[[str], None],
    ) -> None:
        self.cluster = _Executors([Host("Spark's executors", ranks)])
        super().__init__(self.cluster, {})
        self._context, self._start_timeout, self._say = context, start_timeout, say
        self._call, self._variables, self._executable = call, variables, executable
        self._calls: dict[int, socket.socket] = {}
        self._group, self._began = f"ringreduce-{uuid.uuid4()}", time.monotonic()
        self._stage = InheritableThread(self._run_stage, daemon=True)
        self._error = ""
        self._has_warned = self._is_cancelled = False

    def launchers_address(self) -> str:
        return socket.gethostbyname(self._context.getConf().get("spark.driver.host"))

    def start(self, rank: int) -> None:
        if rank == 0:
            self._lines.host_meetings()
            self.callback(self._close)
            self._stage.start()

    def listen(
        self, seconds: float, alarms: Iterable[int] = ()
    ) -> list[tuple[bytes, Record | None]] | None:
        late = set(range(self.cluster.ranks)) - self._calls.keys()
        for rank, call in self._lines.answer(task.PURPOSE, late).items():
            self._calls[rank], self._unread[call.fileno()] = call, b""
        if not self._calls:
            self._keep_start_deadline()
        open_before = [rank for rank, call in self._calls.items() if call.fileno() in self._unread]
        heard = super().listen(seconds, alarms)
        # A keeper kills its rank once the task is gone. A rank that has ended ignores this record.
        for rank in open_before:
            if heard is not None and self._calls[rank].fileno() not in self._unread:
                heard.append((b"", Record(rank, protocol.ENDED, b"%d" % -signal.SIGKILL)))
        if self._error and not self._calls:
            raise LaunchError(f"Spark could not start the job: {self._error}")
        return heard

    def has_ended(self) -> bool:
        return self._is_cancelled or not (self._stage.is_alive() or self._unread)

    def failure(self) -> int:
        return int(bool(self._error))

    def kill(self) -> None:
        self._is_cancelled = True
        self._unread.clear()

    def _terminate(self) -> None:
        self._lines.order(protocol.STOP, signal.SIGTERM)

    def _run_stage(self) -> None:
        context, ranks = self._context, self.cluster.ranks
        try:
            context.setJobGroup(self._group, "ringreduce", interruptOnCancel=True)
            variables = self._variables | self._lines.variables
            given = self._call, variables, unused_port(), self._executable
            stage = context.parallelize(range(ranks), ranks).barrier()
            stage.mapPartitions(functools.partial(task.keep_rank, *given)).collect()
        except Exception as error:
            lines = str(error).splitlines()
            self._error = "\n".join(line for line in lines if not line.startswith("\tat "))

    def _keep_start_deadline(self) -> None:
        waited, ranks = time.monotonic() - self._began, self.cluster.ranks
        shortage = f"Spark has not started {ranks} tasks at once"
        if 0 < self._start_timeout <= waited:
            raise LaunchError(
                f"{shortage} within {self._start_timeout:g} s; its default parallelism is "
                f"{self._context.defaultParallelism}. Lower num_proc, free or add executors, or "
                "raise start_timeout."
            )
        if waited >= _SECONDS_BEFORE_A_NOTICE and not self._has_warned:
            self._has_warned = True
            self._say(f"{shortage} after {waited:.0f} s. It needs a free slot for each.")

    def _close(self) -> None:
        """A keeper whose call is closed ends its rank."""
        for call in self._calls.values():
            call.close()
        if self._stage.is_alive():
            # Spark tries again and again to submit a stage for which it has too few slots.
            self._context._jsc.sc().cancelJobGroupAndFutureJobs(self._group)
            self._stage.join(_SECONDS_FOR_SPARK_TO_END if self._calls else 0)
