"""What ringrun and the workers do at each kind of loss and gain."""

import re
import signal
import textwrap

import pytest

import ringreduce as rr

from jobs import BIN, environment, eventually, finish, is_running, python, run, start, thorough

SETUP = """
import signal
WORKER = int(os.environ["_RINGREDUCE_WORKER"].split()[0])
rr.init()
params = {"w": np.zeros(3)}
opt = rr.DistributedOptimizer(rr.optim.SGD(params, lr=1))
state = rr.elastic.ObjectState(opt=opt, seen=[])
def step():
    opt.step({"w": np.ones(3)})
    state.commit()
def die(worker, at, how=signal.SIGKILL):
    if (WORKER, opt.global_step) == (worker, at):
        os.kill(os.getpid(), how)
"""


def command(flags, body, after=""):
    function = "@rr.elastic.run\ndef train(state):\n" + textwrap.indent(textwrap.dedent(body), "  ")
    source = f"{SETUP}{function}\ntrain(state)\n{textwrap.dedent(after)}"
    flags = flags.split() if isinstance(flags, str) else flags
    return [BIN / "ringrun", "--no-tags", *flags, *python(source)]


def launch(flags, body, after="", **variables):
    return run(command(flags, body, after), environment(**variables), timeout=120)


def test_rank_0_is_lost_and_the_others_go_on_from_the_last_commit_in_their_own_slots():
    body = """
        print("begin", rr.rank(), rr.size(), rr.local_rank(), opt.global_step, params["w"][0])
        while opt.global_step < 10:
            rr.barrier()  # All have made the last commit.
            die(0, at=5)
            params["w"] += 100 * (opt.global_step == 5 and rr.size() == 3)
            step()
    """
    result = launch("-np 3 --min-np 2", body, "print(rr.allreduce(params['w'])[0])").succeeded()
    lines = sorted(result.stdout.splitlines())
    assert [line for line in lines if " 3 " not in line] == [
        *["-10.0"] * 2,
        "begin 0 2 1 5 -5.0",
        "begin 1 2 2 5 -5.0",
    ]
    assert re.fullmatch(
        r"ringrun: worker 0 on \S+ was killed by SIGKILL; going on with 2 ranks from global step "
        r"5\n",
        result.stderr,
    )


def test_a_newcomer_starts_up_while_the_others_train_and_gets_their_state_and_process_sets(
    tmp_path,
):
    (hosts := tmp_path / "hosts").write_text("localhost:2\n")
    source = f"""
        rr.init(process_sets=[odd := rr.ProcessSet([1, 2])])
        state = rr.elastic.ObjectState(steps=0, origin=rr.rank())
        if is_new := rr.rank() == 2:
            print("expects", rr.size(), rr.local_rank(), odd.included(), rr.shard(6).tolist())
            while os.path.getsize("{tmp_path}/steps") < 50:  # The others must get on meanwhile.
                time.sleep(0.01)
        state.register_reset_callbacks([lambda: print("reset", rr.size())])

        @rr.elastic.run
        def train(state):
            while rr.size() < 3:
                with open("{tmp_path}/steps", "a") as file:
                    file.write(".")
                if rr.rank() == state.steps == 0:
                    open("{hosts}", "w").write("localhost slots=3  # one more")
                state.steps += 1
                time.sleep(0.01)
                state.check_host_updates()
            total = odd.included() and rr.allreduce(1, op=rr.Sum, process_set=odd)
            print("end", state.origin, state.steps >= 25, total, os.environ["HOROVOD_SIZE"])

        train(state)
    """
    flags = ["--no-tags", "--host-discovery-script", f"cat {hosts}"]
    result = run([BIN / "ringrun", *flags, *python(source)], timeout=120).succeeded()
    assert sorted(result.stdout.splitlines()) == [
        *["end 0 True 2 3"] * 2,
        "end 0 True False 3",
        "expects 3 2 True [2, 5]",
        *["reset 3"] * 3,
    ]
    assert re.fullmatch("ringrun: worker 2 on .* joined; going on with 3 ranks .*\n", result.stderr)


@pytest.mark.parametrize(
    ("fault", "status", "text"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        thorough("sys.exit(7)", 7, "exited with status 7"),
        ("rr.allreduce(np.ones(2))", 1, "MismatchError"),
        ("raise rr.HorovodInternalError('again')", 1, "3 times in a row .* again"),
    ],
)
def test_the_programs_own_failure_ends_the_job(fault, status, text):
    body = f"""
        if WORKER == 1:
            {fault}
        rr.allreduce(np.ones(3))
    """
    result = launch("-np 2 --min-np 1", body)
    assert result.status == status
    assert re.search(text, result.stderr)


LOOP = "while opt.global_step < 10:\n  die(1, at=5)\n  die(0, at={})\n  step()"


@pytest.mark.parametrize(
    ("flags", "step", "text"),
    [
        ("-np 2 --min-np 2 --elastic-timeout 0.5", -1, "1 of the 2 workers .* no more came"),
        ("-np 3 --min-np 1 --reset-limit 1", 8, "reset 1 times, which is the --reset-limit"),
        ("-np 2 --min-np 1", 8, "every worker that had the state has been lost"),
    ],
)
@pytest.mark.thorough
def test_a_job_that_cannot_go_on_says_why(flags, step, text):
    result = launch(flags, LOOP.format(step))
    assert result.status == 1
    assert re.search(text, result.stderr.splitlines()[-1])


@pytest.mark.thorough
def test_what_was_loaded_before_the_function_survives_a_loss_before_it():
    source = f"""{SETUP}
state.seen = ["loaded"]
die(1, at=0)
rr.elastic.run(lambda state: print(state.seen))(state)
"""
    result = run([BIN / "ringrun", "--no-tags", "-np", 2, "--min-np", 1, *python(source)])
    assert result.succeeded().stdout == "['loaded']\n"
    assert "worker 1 on" in result.stderr


@pytest.mark.parametrize(("worker", "status"), [(0, 1), (1, 0)])
@pytest.mark.thorough
def test_after_training_only_the_loss_of_rank_0_fails_the_job(worker, status):
    result = launch("-np 2 --min-np 1", "pass", f"die({worker}, at=0)")
    assert result.status == status
    assert "Traceback" not in result.stderr


@pytest.mark.thorough
def test_failures_with_commits_between_them_do_not_add_up():
    body = """
        step()
        rr.barrier()
        if opt.global_step < 5:
            raise rr.HorovodInternalError("a blip")
    """
    assert launch("-np 2 --min-np 1", body, "print(opt.global_step)").stdout == "5\n" * 2


@pytest.mark.thorough
def test_below_the_minimum_it_waits_for_the_slot_to_cool_down():
    flags = "-np 2 --min-np 2 --blacklist-cooldown-range 0.5 1"
    result = launch(flags, LOOP.format(-1), "print(rr.size(), params['w'][0])").succeeded()
    assert result.stdout == "2 -10.0\n" * 2
    assert "waits 600 s for more" in result.stderr


@pytest.mark.thorough
def test_a_rank_that_hangs_is_evicted_and_killed():
    body = """
        while opt.global_step < 10:
            if (WORKER, opt.global_step) == (1, 5):
                print(os.getpid())
                time.sleep(600)
            step()
    """
    result = launch("-np 2 --min-np 1", body, RINGREDUCE_TIMEOUT="2").succeeded()
    assert "worker 1 on" in result.stderr
    assert "by the deadline; going on with 1 rank from global step 5" in result.stderr
    assert eventually(lambda: not is_running(int(result.stdout)))


@pytest.mark.thorough
def test_a_worker_that_exits_in_good_order_has_left():
    body = """
        while opt.global_step < 10:
            if (WORKER, opt.global_step) == (0, 5):
                sys.exit(0)
            step()
    """
    result = launch("-np 2 --min-np 1", body, "print(WORKER, params['w'][0])").succeeded()
    assert result.stdout == "1 -10.0\n"
    assert "has exited; going on with 1 rank" in result.stderr


@pytest.mark.parametrize("later", ["exit 3", "echo 'what is this'", "sleep 600"])
@pytest.mark.thorough
def test_a_discovery_script_that_goes_wrong(later, tmp_path):
    script, broken = tmp_path / "my hosts.sh", tmp_path / "broken"
    good = r"printf '# ours\r\nlocalhost\r\n'"
    script.write_text(f"#!/bin/sh\nif [ -e {broken} ]; then {later}; else {good}; fi")
    script.chmod(0o755)
    flags = ["--host-discovery-script", script, "--slots-per-host", 2, "--start-timeout", 3]
    body = f"""
        open("{broken}", "w").close()
        while not rr.allreduce(int(os.path.exists("{tmp_path}/end")), op=rr.Max):
            time.sleep(0.02)
            step()
    """
    job = start(command(flags, body, "print(rr.size())"))
    assert "The last good list of hosts stays in use" in job.stderr.readline()
    (tmp_path / "end").touch()
    assert finish(job).succeeded().stdout == "2\n" * 2
    at_the_start = launch(flags, "pass").failed()
    assert re.fullmatch("ringrun: the discovery script .*\n", at_the_start.stderr)


@pytest.mark.thorough
def test_sigterm_reaches_every_worker():
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (print("saved"), sys.exit(0)))
        rr.barrier()
        rr.rank() or print("ready")
        time.sleep(600)
    """
    job = start(command("-np 2 --min-np 1 --max-restarts 1", body))
    assert job.stdout.readline() == "ready\n"
    job.terminate()
    result = finish(job)
    assert (result.status, result.stdout) == (128 + signal.SIGTERM, "saved\n" * 2)


@pytest.mark.thorough
def test_resets_leave_no_descriptors_threads_or_mappings():
    body = """
        import psutil
        own = psutil.Process()
        shared = sum("ringreduce-" in each.path for each in own.memory_maps(grouped=False))
        state.seen.append((own.num_fds(), own.num_threads(), shared))
        step()
        if len(state.seen) < 20:
            raise rr.HostsUpdatedInterrupt()
    """
    after = "print(max(state.seen[10:]) <= max(state.seen[1:10]), state.seen)"
    assert launch("-np 2 --min-np 1", body, after).succeeded().stdout.count("True") == 2


@pytest.mark.thorough
def test_a_command_that_never_calls_init_runs_once_in_each_slot():
    flags = ["--no-tags", "-np", 2, "--min-np", 1, "--blacklist-cooldown-range", 0, 0]
    result = run([BIN / "ringrun", *flags, "sh", "-c", "echo $HOROVOD_RANK"], timeout=60)
    assert (sorted(result.succeeded().stdout.split()), result.stderr) == (["0", "1"], "")


@pytest.mark.parametrize(("restarts", "status"), [(2, 0), (1, 3)])
def test_max_restarts(restarts, status, tmp_path):
    script = f"echo x >> {tmp_path}/runs; echo ran; [ $(wc -l < {tmp_path}/runs) = 3 ] || exit 3"
    flags = ["--no-mpi", "-np", 1, "--max-restarts", restarts, "--output-filename", tmp_path]
    result = run([BIN / "ringrun", *flags, "sh", "-c", script])
    assert result.status == status
    assert f"restart {restarts} of {restarts}" in result.stderr
    assert (tmp_path / "rank.0/stdout").read_text() == "ran\n" * (restarts + 1)


def test_run_returns_the_results_of_those_that_are_left():
    def work():
        import os

        rr.init()
        first_rank = rr.rank()

        @rr.elastic.run
        def train(state):
            if first_rank == 1:
                os._exit(1)
            return first_rank, int(rr.allreduce(1, op=rr.Sum))

        return train(rr.elastic.ObjectState())

    assert rr.run(work, num_proc=3, min_num_proc=2) == [(0, 2), (2, 2)]
