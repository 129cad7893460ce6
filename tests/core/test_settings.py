import logging

import pytest

from ringreduce.core.roster import Roster
from ringreduce.core.settings import Settings, read_settings


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"RINGREDUCE_TIMEOUT": ""}, Settings(stall_warning=60, timeout=1800)),
        ({"RINGREDUCE_TIMEOUT": " 0 "}, Settings(timeout=0)),
        ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "5"}, Settings(stall_warning=5)),
        (
            {"RINGREDUCE_TIMEOUT": "2.5", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "9"},
            Settings(timeout=2.5),
        ),
        (
            {"HOROVOD_STALL_CHECK_DISABLE": "1", "RINGREDUCE_TIMEOUT": "7"},
            Settings(stall_warning=0, timeout=7),
        ),
        ({"HOROVOD_LOG_LEVEL": "TRACE"}, Settings(log_level=logging.DEBUG)),
        ({"HOROVOD_TIMELINE": "Trace.json"}, Settings(timeline="Trace.json")),
        ({"HOROVOD_TIMELINE": "DYNAMIC"}, Settings()),
        ({"RINGREDUCE_SHARED_MEMORY": "Off"}, Settings(shared_memory=False)),
        ({"RINGREDUCE_BACKLOG_MB": "64"}, Settings(backlog_mb=64)),
        ({"RINGREDUCE_REPLICA_CHECK": "raise"}, Settings(replica_check="raise")),
    ],
)
def test_settings(environ, expected):
    assert read_settings(environ) == expected


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
@pytest.mark.parametrize("variable", ["RINGREDUCE_TIMEOUT", "HOROVOD_LOG_LEVEL"])
def test_a_bad_value_names_its_variable(variable, value):
    with pytest.raises(ValueError, match=f"{variable} is '{value}', but must be"):
        read_settings({variable: value})


def test_ranks_on_uneven_hosts_in_any_order():
    rosters = [Roster(rank, range(6), "abacab", [0, 1, 0, 3, 0, 1]) for rank in range(6)]
    local = [(roster.local_rank, roster.local_size) for roster in rosters]
    cross = [(roster.cross_rank, roster.cross_size) for roster in rosters]
    assert local == [(0, 3), (0, 2), (1, 3), (0, 1), (2, 3), (1, 2)]
    assert cross == [(0, 3), (1, 3), (0, 2), (2, 3), (0, 1), (1, 2)]


def test_naming_ranks():
    roster = Roster(0, range(6), "aaabaa", [0, 0, 0, 3, 0, 0])
    assert roster.name([5, 3, 2, 1, 0]) == "ranks 0-2, 5 on a and rank 3 on b"
    assert roster.subset([0, 3, 5]).name([1, 2]) == "rank 3 on b and rank 5 on a"
