"""What ringrun shows of a job: its lines, its progress bars and its end."""

import io
import os
import re

import hypothesis
import hypothesis.strategies as st
import pytest
from terminals import in_a_terminal, screen_after

from ringreduce.launch.rank.protocol import Record, split_record
from ringreduce.launch.supervise import console

from jobs import BIN, KINDS, environment, eventually, flags_for, is_running, python, run

HOST = os.uname().nodename
TAGGED = [BIN / "ringrun", "-np", 2]
quick = hypothesis.settings(database=None, deadline=None, derandomize=True)


def shown(kind, *writes, finished=True):
    stream = io.TextIOWrapper(io.BytesIO())
    output = kind(stream)
    for rank, data in writes:
        output.write(rank, b"[%d] " % rank, data)
    output.end_lines() if finished else output.flush()
    data = stream.buffer.getvalue()
    return screen_after(data.replace(b"\n", b"\r\n")) if kind is console.Terminal else data


@quick
@hypothesis.given(st.binary(max_size=9000), st.binary(max_size=9).filter(lambda b: b"\n" not in b))
def test_records_carry_any_bytes(data, noise):
    blocks = list(Record(70_000, b"o", data).encoded())
    lines = b"".join(blocks).splitlines(keepends=True)
    assert {len(line) for line in lines} == {512}
    assert max(map(len, blocks)) <= 4096
    said, records = zip(*(split_record(noise + line) for line in lines), strict=True)
    assert set(said) == {noise}
    assert {record[:2] for record in records} == {(70_000, b"o")}
    assert b"".join(record.data for record in records) == data


@quick
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.text("ab\n", min_size=1, max_size=4)), max_size=10)
)
def test_lines_come_whole_however_ranks_interleave(writes):
    encoded = [(rank, text.encode()) for rank, text in writes]
    logged = shown(console.Log, *encoded).decode().splitlines()
    on_screen = shown(console.Terminal, *encoded)
    for rank in range(3):
        own = "".join(text for source, text in writes if source == rank).splitlines()
        for lines in (logged, on_screen):
            assert [line[4:] for line in lines if line.startswith(f"[{rank}]")] == own


def test_a_progress_bar_stays_live_below_other_ranks_lines():
    writes = [(0, b"\r 10%"), (0, b"\r 20%"), (1, b"loss\n"), (0, b"\r 30%"), (1, b"done\n")]
    assert shown(console.Terminal, *writes, finished=False) == ["[1] loss", "[1] done", "[0]  30%"]


def test_a_log_gets_a_bars_state_now_and_then(monkeypatch):
    writes = [(0, b"\r%d%%" % n) for n in (10, 20, 30)] + [(0, b"\n"), (1, b"a,b\r"), (1, b"\n")]
    assert shown(console.Log, *writes) == b"[0] 30%\n[1] a,b\r\n"
    monkeypatch.setattr(console, "_SECONDS_BETWEEN_SNAPSHOTS", 0)
    assert shown(console.Log, *writes[:4]) == b"[0] 10%\n[0] 20%\n[0] 30%\n"


@pytest.mark.parametrize("mpi", KINDS)
def test_long_lines_from_all_ranks_at_once(mpi, tmp_path):
    source = """
        letter = os.environ["HOROVOD_RANK"].encode()
        for _ in range(100):
            for _ in range(7):
                os.write(1, letter * 1001)
            os.write(1, b"\\n")
        os.write(2, b"no end")
    """
    command = [*TAGGED, *flags_for(mpi), "--output-filename", tmp_path / "logs", *python(source)]
    result = run(command, environment(mpi)).succeeded()
    lines = [f"{rank}" * 7007 for rank in (0, 1)]
    assert sorted(result.stdout.splitlines()) == sorted([f"[{e[0]}] {e}" for e in lines] * 100)
    assert sorted(result.stderr.splitlines()) == ["[0] no end", "[1] no end"]
    for rank, line in enumerate(lines):
        assert (tmp_path / f"logs/rank.{rank}/stdout").read_text() == f"{line}\n" * 100
        assert (tmp_path / f"logs/rank.{rank}/stderr").read_text() == "no end"


@pytest.mark.parametrize("mpi", KINDS)
def test_tqdm_a_prompt_and_ctrl_c_in_a_terminal(mpi):
    source = """
        import tqdm
        rr.init()
        for step in tqdm.trange(3, disable=True if rr.rank() else None, mininterval=0):
            rr.barrier()
            rr.rank() and print("step", step)
        rr.barrier()
        if rr.rank() == 0:
            print("hello", input("name? "))
        time.sleep(600)
    """
    with in_a_terminal([*TAGGED, *flags_for(mpi), *python(source)], mpi) as (
        process,
        keyboard,
        read_until,
    ):
        read_until(b"step 2")
        read_until(b"name? ")
        os.write(keyboard, b"x\n")
        screen = read_until(b"hello x")
        os.write(keyboard, b"\x03")
        assert read_until()[-1].endswith("ringrun: stopped by SIGINT")
    assert process.returncode == 130
    assert [line for line in screen if line.startswith("[1]")] == [
        f"[1] step {n}" for n in range(3)
    ]
    (bar,) = (line for line in screen if "%" in line)
    assert re.fullmatch(r"\[0\] 100%\|.+\| 3/3 \[.*\]", bar)


@pytest.mark.parametrize("mpi", KINDS)
@pytest.mark.parametrize(
    ("failure", "status", "account"),
    [
        ("import absent", 1, "status 1. Its last message:\nringrun:   ModuleNotFoundError: No"),
        ("rr.init(); sys.exit('no data')", 1, "status 1. Its last message:\nringrun:   no data"),
        ("rr.init(); os.kill(os.getpid(), 11)", 139, "was killed by SIGSEGV"),
        ("rr.init(); os._exit(0)", 1, "exited without leaving the job"),
        ("rr.init(); rr.shutdown(); time.sleep(1.5); sys.exit(5)", 5, "exited with status 5"),
    ],
)
def test_the_last_lines_say_who_failed_and_why(mpi, failure, status, account):
    source = f"if os.environ['HOROVOD_RANK'] == '1': {failure}\nrr.init()\nrr.barrier()"
    result = run([*TAGGED, *flags_for(mpi), *python(source)], environment(mpi), timeout=120)
    ending = result.stderr[result.stderr.index("ringrun: ") :]
    assert result.status == status
    assert ending.startswith(f"ringrun: rank 1 on {HOST} failed first: it ")
    assert account in ending


def test_a_failure_ends_the_job_even_if_a_wrapper_hides_it():
    wrapper = ["sh", "-c", '"$@"; sleep 600', "sh"]
    source = "rr.init()\nsys.exit(4) if rr.rank() else time.sleep(600)"
    assert run([*TAGGED, *wrapper, *python(source)], timeout=120).status == 4


@pytest.mark.parametrize("mpi", KINDS)
def test_what_a_rank_leaves_running_ends_with_it(mpi):
    command = [
        *TAGGED,
        *flags_for(mpi),
        "--no-tags",
        "--mpi-args=--tag-output -l",
        "sh",
        "-c",
        "sleep 600 & echo $!",
    ]
    result = run(command, environment(mpi), timeout=120).succeeded()
    assert result.stderr == ""
    first, second = map(int, result.stdout.split())
    assert eventually(lambda: not is_running(first) and not is_running(second))


@pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
def test_a_signal_to_a_ranks_group_names_that_rank(mpi):
    script = '[ "$HOROVOD_RANK" = 0 ] || kill 0; sleep 600'
    ending = (
        run([*TAGGED, *flags_for(mpi), "sh", "-c", script], timeout=120)
        .failed()
        .stderr.splitlines()[-1]
    )
    assert f"first rank to be stopped was 1 on {HOST}, which was killed by SIGTERM" in ending


def test_a_closed_pipe_ends_the_job_quietly():
    result = run(["sh", "-c", '"$@" | head -n 1', "sh", *TAGGED, "--no-tags", "yes"], timeout=120)
    assert (result.stdout, result.stderr) == ("y\n", "")


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams(closed, tmp_path):
    command = [*TAGGED, "--no-mpi", "sh", "-c", "echo lost && cat && touch $HOROVOD_RANK"]
    result = run(["sh", "-c", f'"$@" {closed}', "sh", *command], cwd=tmp_path).succeeded()
    assert (result.stderr, sorted(os.listdir(tmp_path))) == ("", ["0", "1"])


def test_without_mpi_rank_0_gets_all_of_the_input():
    command = ["sh", "-c", 'seq 300000 | "$@"', "sh", *TAGGED, "--no-mpi", "wc", "-l"]
    assert sorted(run(command).succeeded().stdout.splitlines()) == ["[0] 300000", "[1] 0"]


def test_ranks_that_never_start_are_named(tmp_path):
    (tmp_path / "mpiexec").write_text('#!/bin/sh\n[ "$1" = --version ] || exec sleep 600')
    (tmp_path / "mpiexec").chmod(0o755)
    (tmp_path / "bin").symlink_to(tmp_path)
    (tmp_path / "lib").mkdir()
    env = environment(MPI4PY_LIBMPI=str(tmp_path / "lib"), HOROVOD_START_TIMEOUT="1")
    result = run([*TAGGED, "true"], env, timeout=120).failed()
    assert f"no rank started on {HOST} within 1 s" in result.stderr


def test_only_the_harmless_messages_of_mpiexec_are_dropped():
    said = (
        "mpiexec: Forwarding signal 10 to job\n"
        "plm:ssh: Warning: setpgid(38,38) failed in parent with errno=Permission denied(13)\n"
        "b: Permission denied (publickey).\n"
    )
    # What a rank's keeper writes arrives as mpiexec's own.
    program = ["sh", "-c", 'printf %s "$0" > /proc/$PPID/fd/1', said]
    result = run([BIN / "ringrun", "-np", 1, *program]).succeeded()
    assert result.stderr == "b: Permission denied (publickey).\n"
