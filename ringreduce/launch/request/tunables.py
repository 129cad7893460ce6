"""horovodrun's settings, which come from flags or from a config file."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ringreduce.core.settings import LOG_LEVELS, SWITCH, one_of, seconds
from ringreduce.launch.request.hosts import read_small_file

switch = one_of(SWITCH)


def _number(text: str) -> float:
    try:
        return seconds(text)
    except ValueError:
        raise ValueError("a number, 0 or more") from None


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdecimal()) or int(text) < least:
            raise ValueError(f"a whole number from {least}")
        return int(text)

    return parse


def pair_of_seconds(text: str) -> tuple[float, float]:
    try:
        low, high = map(seconds, text.replace(",", " ").split())
    except ValueError:
        raise ValueError("two numbers of seconds") from None
    return low, high


class Tunable(NamedTuple):
    flag: str  # A switch has a --no- form too.
    key: str
    parse: Callable[[str], object]
    variable: str = ""  # Without a variable, the setting has no effect in ringreduce.
    help: str = ""
    option: str = ""  # In an elastic job it sets this field of ElasticOptions.


_LEVELS = one_of({name: name for name in LOG_LEVELS})
STALL_CHECK = Tunable(
    "stall-check", "stall_check.enabled", switch, "HOROVOD_STALL_CHECK_DISABLE", "on by default"
)
CONTROLLER = Tunable("gloo", "controller", one_of({"gloo": True, "mpi": None}))
LOG_TIMESTAMP = Tunable("log-with-timestamp", "logging.with_timestamp", switch)
_IN_SECTIONS = {
    "params": {
        "fusion_threshold_mb": _number,
        "cycle_time_ms": _number,
        "cache_capacity": _number,
        "hierarchical_allreduce": switch,
        "hierarchical_allgather": switch,
        "torus_allreduce": switch,
    },
    "library_options": {
        "mpi_threads_disable": switch,
        "num_nccl_streams": _number,
        "thread_affinity": str,
    },
}
_AUTOTUNE = (
    "warmup_samples",
    "steps_per_sample",
    "bayes_opt_max_samples",
    "gaussian_process_noise",
)


def _elastic(flag: str, option: str, parse: Callable[[str], object], text: str) -> Tunable:
    key = flag.removeprefix("elastic-").replace("-", "_")
    return Tunable(flag, f"elastic.{key}", parse, "", text, option)


MAX_RESTARTS = Tunable(
    "max-restarts", "max_restarts", _whole(0), "", "start a job that fails again, up to N times"
)
ELASTIC = [
    _elastic("min-np", "least", _whole(1), "carry on while this many workers are left"),
    _elastic("max-np", "most", _whole(1), "use no more workers than this"),
    _elastic("host-discovery-script", "discovery_script", str, "prints the hosts that may be used"),
    _elastic("slots-per-host", "slots_per_host", _whole(1), "for hosts that it gives no number"),
    _elastic("elastic-timeout", "timeout", seconds, "to wait for enough workers (default: 600)"),
    _elastic("reset-limit", "reset_limit", _whole(0), "end the job after this many changes"),
    _elastic(
        "blacklist-cooldown-range",
        "cooldown",
        pair_of_seconds,
        "use a lost slot again after LOW seconds, doubled for each loss up to HIGH",
    ),
    Tunable(
        "gloo-timeout-seconds",
        "library_options.gloo_timeout_seconds",
        seconds,
        help="before a stopped or unreachable worker is dropped (default: 30)",
        option="silence",
    ),
    MAX_RESTARTS,
]
TUNABLES = [
    Tunable("timeline-filename", "timeline.filename", str, "RINGREDUCE_TIMELINE", "a Chrome trace"),
    Tunable(
        "timeline-mark-cycles",
        "timeline.mark_cycles",
        switch,
        "RINGREDUCE_TIMELINE_MARK_CYCLES",
        "mark each time that a rank announces calls",
    ),
    STALL_CHECK,
    Tunable(
        "stall-check-warning-time-seconds",
        "stall_check.warning_time_seconds",
        seconds,
        "RINGREDUCE_STALL_WARNING",
        "without progress, before a warning (default: 60)",
    ),
    Tunable(
        "stall-check-shutdown-time-seconds",
        "stall_check.shutdown_time_seconds",
        seconds,
        "RINGREDUCE_TIMEOUT",
        "without progress, before an error (default: 1800)",
    ),
    Tunable("log-level", "logging.level", _LEVELS, "RINGREDUCE_LOG_LEVEL", ", ".join(LOG_LEVELS)),
    LOG_TIMESTAMP,
    Tunable("log-hide-timestamp", "logging.hide_timestamp", switch),
    Tunable("autotune", "autotune.enabled", switch),
    Tunable("autotune-log-file", "autotune.log_file", str),
    *(
        Tunable(f"autotune-{key}".replace("_", "-"), f"autotune.{key}", _number)
        for key in _AUTOTUNE
    ),
    *(
        Tunable(key.replace("_", "-"), f"{section}.{key}", parse)
        for section, keys in _IN_SECTIONS.items()
        for key, parse in keys.items()
    ),
]
_BY_KEY = {tunable.key: tunable for tunable in [CONTROLLER, *TUNABLES, *ELASTIC]}
_SECTIONS = {key.partition(".")[0] for key in _BY_KEY if "." in key}


def variables_for(values: Mapping[Tunable, object]) -> dict[str, str]:
    variables = {each.variable: str(value) for each, value in values.items() if each.variable}
    if STALL_CHECK in values:
        variables[STALL_CHECK.variable] = str(not values[STALL_CHECK])
    if values.get(STALL_CHECK) is False:
        variables |= {"RINGREDUCE_STALL_WARNING": "0", "RINGREDUCE_TIMEOUT": "0"}
    return variables


def read_config_file(path: str) -> dict[Tunable, object]:
    import yaml

    # Latin-1 in a comment must not stop the parser, which refuses undecodable text.
    text = read_small_file(path, "config file").encode(errors="replace").decode()
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(
            f"{path}, line {line}: {error.problem}. The file must be YAML, indented with spaces."
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ValueError(f"{path} is not a YAML text file") from None

    values: dict[Tunable, object] = {}
    for key, node, where in _settings_in(root, "", path):
        tunable = _BY_KEY[key]
        if tunable in values:
            raise ValueError(f"{where}: {key} is set twice. Remove one.")
        if node.id == "sequence" and tunable.parse is pair_of_seconds:
            node = yaml.ScalarNode("", " ".join(str(each.value) for each in node.value))
        if node.id != "scalar":
            raise ValueError(f"{where}: {key} takes a single value")
        try:
            values[tunable] = None if _is_null(node) else tunable.parse(node.value)
        except ValueError as expected:
            raise ValueError(f"{where}: {key} is {node.value!r}, but must be {expected}") from None
    return {tunable: value for tunable, value in values.items() if value is not None}


def _settings_in(mapping: Any, prefix: str, path: str) -> Iterator[tuple[str, Any, str]]:
    if mapping is None or _is_null(mapping):
        return
    if mapping.id != "mapping":
        where = f"{path}, line {mapping.start_mark.line + 1}"
        raise ValueError(f"{where}: expected `name: value`, with a space after the colon")
    for name, node in mapping.value:
        key, where = f"{prefix}{name.value}", f"{path}, line {name.start_mark.line + 1}"
        if key in _SECTIONS:
            yield from _settings_in(node, f"{key}.", path)
        elif key in _BY_KEY:
            yield key, node, where
        else:
            (close,) = difflib.get_close_matches(key, [*_BY_KEY, *_SECTIONS], 1, 0)
            raise ValueError(f"{where}: there is no setting {key!r}. The closest is {close}.")


def _is_null(node: Any) -> bool:
    return bool(node.tag.endswith(":null"))
