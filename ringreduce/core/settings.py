"""The variables that `init()` reads. Ours wins over Horovod's, which is in brackets.

- `RINGREDUCE_STALL_WARNING` (`HOROVOD_STALL_CHECK_TIME_SECONDS`): the seconds without progress
  before a warning. The default is 60, and 0 is never.
- `RINGREDUCE_TIMEOUT` (`HOROVOD_STALL_SHUTDOWN_TIME_SECONDS`): the same before a `StallError`.
  The default is 1800. `HOROVOD_STALL_CHECK_DISABLE=1` makes 0 the default of both.
- `RINGREDUCE_LOG_LEVEL` (`HOROVOD_LOG_LEVEL`): `trace`, `debug`, `info`, `warning`, `error` or
  `fatal`. `info` shows the link, the kernels and each rank's GPU.
- `RINGREDUCE_TIMELINE` (`HOROVOD_TIMELINE`): the file for a timeline of the whole job.
- `RINGREDUCE_TIMELINE_MARK_CYCLES` (`HOROVOD_TIMELINE_MARK_CYCLES`): its `mark_cycles`.
- `RINGREDUCE_SHARED_MEMORY`: `off` sends data through MPI or TCP within a host too.
- `RINGREDUCE_INTERFACE` (`HOROVOD_GLOO_IFACE`): the name or address of the interface on which a
  rank without MPI listens. The default is the one that leads to rank 0.
- `RINGREDUCE_SECRET`: a text that keeps strangers out of a job without MPI.
- `RINGREDUCE_CHOOSE_GPU`: `off` keeps `init()` from choosing a GPU if CuPy has been imported.
- `RINGREDUCE_REPLICA_CHECK`: `warn`, `raise` or `off`, for replicas that differ.
- `RINGREDUCE_DATA_CHECK`: `off` drops the notice about ranks with equal gradients.
- `RINGREDUCE_BACKLOG_MB`: the MiB of updates that a late rank keeps under
  `replicas_to_aggregate`. The default is 1024.
"""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

SWITCH = dict.fromkeys(["1", "on", "true", "yes"], True) | dict.fromkeys(
    ["0", "off", "false", "no"], False
)
LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}


def seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of seconds, or 0 for none")


def _mebibytes(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise ValueError("a whole number of MiB, from 1")
    return int(text)


def _timeline_path(text: str) -> str:
    return "" if text == "DYNAMIC" else text  # Horovod's DYNAMIC waits for start_timeline.


def one_of(choices: Mapping[str, object]) -> Callable[[str], object]:
    def parse(text: str) -> object:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[text.lower()]

    return parse


def _setting(default: object, parse: Callable[[str], object], horovod: str = "") -> Any:
    return field(default=default, metadata={"parse": parse, "horovod": horovod})


@dataclass(frozen=True)
class Settings:
    """A field `x` is set by RINGREDUCE_X or, failing that, by its Horovod variable."""

    DEADLINE: ClassVar[str] = "RINGREDUCE_TIMEOUT"  # Messages say that this sets `timeout`.

    stall_warning: float = _setting(60.0, seconds, "HOROVOD_STALL_CHECK_TIME_SECONDS")
    timeout: float = _setting(1800.0, seconds, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS")
    log_level: int | None = _setting(None, one_of(LOG_LEVELS), "HOROVOD_LOG_LEVEL")
    timeline: str = _setting("", _timeline_path, "HOROVOD_TIMELINE")
    timeline_mark_cycles: bool = _setting(False, one_of(SWITCH), "HOROVOD_TIMELINE_MARK_CYCLES")
    shared_memory: bool = _setting(True, one_of(SWITCH))
    choose_gpu: bool = _setting(True, one_of(SWITCH))
    replica_check: str = _setting("warn", one_of({m: m for m in ("warn", "raise", "off")}))
    data_check: bool = _setting(True, one_of(SWITCH))
    backlog_mb: int = _setting(1024, _mebibytes)
    interface: str = _setting("", str, "HOROVOD_GLOO_IFACE")
    secret: str = field(default="", repr=False, metadata={"parse": str, "horovod": ""})


def read_settings(environ: Mapping[str, str]) -> Settings:
    def read(variable: str, parse: Callable[[str], object]) -> Any:
        text = environ.get(variable, "").strip()
        try:
            return parse(text) if text else None
        except ValueError as expected:
            raise ValueError(f"{variable} is {text!r}, but must be {expected}") from None

    stall_checks_off = read("HOROVOD_STALL_CHECK_DISABLE", one_of(SWITCH))
    values: dict[str, Any] = {}
    for setting in fields(Settings):
        parse = setting.metadata["parse"]
        value = read(f"RINGREDUCE_{setting.name.upper()}", parse)
        if value is None and stall_checks_off and parse is seconds:
            value = 0.0
        if value is None:
            value = read(setting.metadata["horovod"], parse)
        if value is not None:
            values[setting.name] = value
    return Settings(**values)
