"""horovodrun's command lines, hostfiles and config files, and Slurm's variables."""

import shlex
from ipaddress import IPv4Interface

import hypothesis
import hypothesis.strategies as st
import pytest

from ringreduce.core.settings import read_settings
from ringreduce.launch.cluster.cluster import choose_cluster
from ringreduce.launch.cluster.network import choose_network, variables_for
from ringreduce.launch.cluster.probe import Interface, Machine
from ringreduce.launch.errors import LaunchError
from ringreduce.launch.plan import plan_job
from ringreduce.launch.request.flags import parse_flags
from ringreduce.launch.request.hosts import (
    HOSTFILE_VARIABLES,
    Host,
    parse_hosts,
    place,
    read_hostfile,
)
from ringreduce.launch.request.options import ElasticOptions

from jobs import BIN, MPIS, environment, run

CONFIG = """\
controller: gloo
params:
  fusion_threshold_mb: 32  # café
  hierarchical_allreduce: false
autotune:
timeline:
  filename: 'a trace.json'
  mark_cycles: yes
stall_check:
  warning_time_seconds: 12
  shutdown_time_seconds: "24"
logging:
  level: INFO
"""
AS_SAVED = {
    "plain": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": lambda text: text.encode("latin-1"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "untidy": lambda text: text.replace("\n", "  \n\n").rstrip().encode(),
}


def flags(line, **environ):
    return parse_flags([*shlex.split(line), "python", "x.py", "-np", "9"], environ)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_hostfile_as_people_save_it(file, saved):
    file.write_bytes(AS_SAVED[saved]("# café\n\na slots=2\nb:2 # spare\nc\n"))
    assert read_hostfile(file) == [("a", 2), ("b", 2), ("c", 1)]
    with pytest.raises(ValueError, match=r"6 ranks .* have 5 slots \(a:2, b:2, c:1\)"):
        place(6, read_hostfile(file))


@pytest.mark.parametrize(
    "text",
    ["a\na", "  a\tslots = 2", "a SLOTS=2 max_slots=4", "a 2", "a : 2", "a\xa0slots=02"],
)
def test_other_ways_to_write_two_slots(file, text):
    file.write_text(text)
    assert read_hostfile(file) == [("a", 2)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b slots=two", "whole number from 1"),
        ("b:0", "whole number from 1"),
        ("b:", "whole number from 1"),
        ("b slots=2 gpus=8", "cannot read 'b slots=2 gpus=8'"),
        ("b c", "cannot read"),
        ("b,c", "not a host name"),
        ("-oProxyCommand=x", "not a host name"),
        ("$(reboot)", "not a host name"),
        ("me@b", "~/.ssh/config"),
    ],
)
def test_a_bad_line_is_reported_by_number(file, line, cause):
    file.write_text(f"# ours\r\na\r\n{line}\r\n")
    with pytest.raises(ValueError, match="line 3") as caught:
        read_hostfile(file)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("path", "cause"), [("/dev/null", "no host"), ("/dev/zero", "1 MiB"), ("/", "Is a directory")]
)
def test_what_is_no_hostfile(path, cause):
    with pytest.raises(ValueError, match=cause):
        read_hostfile(path)


@hypothesis.seed(0)
@hypothesis.settings(database=None, deadline=None)
@hypothesis.given(
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 5)), min_size=1), st.data()
)
def test_hosts_are_filled_in_order(entries, data):
    hosts = parse_hosts(" , ".join(f"{name}:{slots}" for name, slots in entries))
    ranks = data.draw(st.integers(1, sum(slots for _, slots in entries)))
    *full, last = placed = place(ranks, hosts)
    assert sum(host.slots for host in placed) == ranks
    assert full == hosts[: len(full)]
    assert last.name == hosts[len(full)].name
    assert 1 <= last.slots <= hosts[len(full)].slots


@pytest.mark.parametrize("saved", AS_SAVED)
def test_a_config_file_as_people_save_it_and_flags_win(file, saved):
    file.write_bytes(AS_SAVED[saved](CONFIG))
    request = flags(f"--stall-check-warning-time-seconds 3 --config-file {file} --cycle-time-ms 2")
    settings = read_settings(request.options.variables)
    assert (settings.timeline, settings.timeline_mark_cycles) == ("a trace.json", True)
    assert (settings.stall_warning, settings.timeout, settings.log_level) == (3, 24, 20)
    assert request.without_effect == ["controller", "params.fusion_threshold_mb", "--cycle-time-ms"]
    assert request.command == ["python", "x.py", "-np", "9"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeline:\n\tfilename: x", "line 2: .* indented with spaces"),
        ("timeline:\n  filenme: x", "line 2: .* closest is timeline.filename"),
        ("timeline:\nfilename: x", "line 2: there is no setting 'filename'"),
        ("timeline:\n  filename:x", "line 2: .* space after the colon"),
        ("logging:\n  level: LOUD", "line 2: logging.level is 'LOUD', but must be one of"),
        ("params:\n  cycle_time_ms: -1", "line 2: .* 0 or more"),
        ("params:\n  cycle_time_ms: [1]", "line 2: .* single value"),
        ("controller: mpi\ncontroller: gloo", "line 2: controller is set twice"),
        ("\0", "not a YAML text file"),
    ],
)
def test_a_bad_config_file(file, text, message):
    file.write_text(text)
    with pytest.raises(ValueError, match=message):
        flags(f"--config-file {file}")


def test_horovods_flags():
    request = flags(
        "-np 3 -H a:2,b:2 -p 22 --network-interface x --network-interfaces y,z --start-timeout 9 "
        "--mpi --no-stall-check --log-level DEBUG --no-autotune --disable-cache --gloo "
        "--mpi-args='-x A=1 -x B -x UNSET --mca a \"b c\"' -x C== --log-without-timestamp",
        B="2",
    )
    options = request.options
    assert (options.ranks, options.ssh_port, options.start_timeout) == (3, 22, 9)
    assert (options.interfaces, options.mpi_args) == (["x", "y", "z"], ["--mca", "a", "b c"])
    assert [options.variables.get(name) for name in ("A", "B", "C", "UNSET")] == [
        "1",
        "2",
        "=",
        None,
    ]
    settings = read_settings({"RINGREDUCE_TIMEOUT": "5", **options.variables})
    assert (settings.stall_warning, settings.timeout, settings.log_level) == (0, 0, 10)
    assert request.without_effect == ["--gloo", "--disable-cache"]


def test_elastic_options_come_from_flags_and_from_a_file(tmp_path):
    (file := tmp_path / "job.yaml").write_text(
        "max_restarts: 2\nelastic:\n  min_np: 1\n  timeout: 5\n  blacklist_cooldown_range: [1, 9]\n"
    )
    request = flags(f"--config-file {file} --max-num-proc 8 --elastic-timeout 7")
    assert request.options.elastic == ElasticOptions(1, 8, timeout=7, cooldown=(1, 9))
    assert (request.max_restarts, request.without_effect) == (2, [])
    assert flags("--reset-limit 3").without_effect == ["--reset-limit"]
    with pytest.raises(ValueError, match="must be in that order"):
        flags("--min-np 5 --max-np 4")


@pytest.mark.parametrize("mpi", MPIS)
def test_a_dry_run_reaches_no_host_and_gives_one_notice(mpi):
    line = "--dry-run -np 3 -H 198.51.100.1:2,198.51.100.2:2 -p 2200"
    line += " --autotune --gloo -x A=1 echo 'a b'"
    result = run([BIN / "ringrun", *shlex.split(line)], environment(mpi)).succeeded()
    assert result.stderr == "ringrun: these have no effect in ringreduce: --autotune, --gloo\n"
    report = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert report["hosts"] == "198.51.100.1:2,198.51.100.2:1"
    assert f" {report['hosts']} " in report["launcher"]
    assert " -p 2200" in report["ssh"]
    assert (report["variable"], report["each rank"]) == ("A=1", "echo 'a b'")


def test_check_build():
    report = run([BIN / "ringrun", "--check-build"]).succeeded().stdout
    for line in ("[X] PyTorch", "[X] MPI (Open MPI, ", "[ ] NCCL"):
        assert line in report


@pytest.fixture
def allocation(tmp_path):
    scontrol = tmp_path / "scontrol"
    expected = "show hostnames 198.51.100.[1-3]"
    scontrol.write_text(f'#!/bin/sh\n[ "$*" = "{expected}" ] && printf "198.51.100.%s\\n" 1 2 3')
    scontrol.chmod(0o755)
    nodes = {"SLURM_JOB_NODELIST": "198.51.100.[1-3]", "SLURM_TASKS_PER_NODE": "2(x2),1"}
    return {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": "7", **nodes}


@pytest.mark.parametrize(
    ("line", "slots"),
    [("", [2, 2, 1]), ("-np 3", [2, 1]), ("-np 11", [4, 4, 3]), ("-H 198.51.100.1:4", [4])],
)
def test_hosts_and_count_come_from_slurm(allocation, line, slots):
    cluster = choose_cluster(flags(line).options, allocation)
    assert cluster.hosts == [Host(f"198.51.100.{n}", count) for n, count in enumerate(slots, 1)]
    assert (cluster.by_slurm, cluster.ssh) == (True, None)


def test_hosts_outside_the_allocation_are_reached_by_ssh(allocation):
    assert choose_cluster(flags("-H 198.51.100.9").options, allocation).ssh


def test_without_scontrol_hosts_must_be_given(allocation):
    allocation["PATH"] = "/absent"
    with pytest.raises(LaunchError, match="give the hosts with -H"):
        choose_cluster(flags("").options, allocation)
    assert choose_cluster(flags("-H localhost:2").options, allocation).is_local


def test_one_launcher_for_each_task_is_refused(allocation):
    with pytest.raises(LaunchError, match="Leave out srun"):
        choose_cluster(flags("").options, allocation | {"SLURM_STEP_NUM_TASKS": "5"})


def test_ringrun_runs_in_slurms_interactive_shell(allocation):
    shell = {"SLURM_STEP_NUM_TASKS": "5", "SLURM_PTY_PORT": "40000"}
    assert choose_cluster(flags("").options, allocation | shell).ranks == 5


def test_a_heterogeneous_job_has_all_of_its_parts():
    parts = {"SLURM_JOB_ID": "7", "SLURM_HET_SIZE": "2", "SLURM_JOB_NODELIST": "198.51.100.1"}
    for part, tasks in enumerate("13"):
        parts[f"SLURM_JOB_NODELIST_HET_GROUP_{part}"] = f"198.51.100.{part + 1}"
        parts[f"SLURM_TASKS_PER_NODE_HET_GROUP_{part}"] = tasks
    spawner = plan_job(flags("--no-mpi").options, ["true"], parts, survey=False).spawner
    assert ["--het-group=1" in spawner.command_for(rank) for rank in range(4)] == [0, 1, 1, 1]
    with pytest.raises(LaunchError, match=r"heterogeneous Slurm job\. Add --no-mpi"):
        plan_job(flags("").options, ["true"], parts, survey=False)


@pytest.mark.parametrize("variable", HOSTFILE_VARIABLES)
def test_a_variable_may_name_the_hostfile(variable, tmp_path):
    (tmp_path / "nodes").write_text("198.51.100.1\n198.51.100.1\n198.51.100.2\n")
    cluster = choose_cluster(flags("").options, {variable: str(tmp_path / "nodes")})
    assert cluster.hosts == [Host("198.51.100.1", 2), Host("198.51.100.2", 1)]


@pytest.mark.parametrize("name", ["absent", "stock"])
def test_a_default_hostfile_without_hosts_means_this_host(name, tmp_path):
    (tmp_path / "stock").write_text("# List your hosts here.\n")
    assert choose_cluster(flags("-np 2").options, {"PBS_NODEFILE": str(tmp_path / name)}).is_local


def test_max_slots_alone_gives_the_slots():
    assert parse_hosts("a max_slots=4,b slots=2 max-slots=4") == [Host("a", 4), Host("b", 2)]


def machine(name, *interfaces, ssh=None):
    pairs = [each.split() for each in ("docker0 172.17.0.1/16", *interfaces)]
    return Machine(name, name, [Interface(n, IPv4Interface(a)) for n, a in pairs], False, ssh)


def chosen(here, *machines, wanted=()):
    network = choose_network(here, machines, wanted)
    return [own[0].name for own in network.interfaces], network.launchers_address


def test_of_two_shared_subnets_the_one_that_ssh_took_is_used():
    a = machine("a", "x0 10.1.0.1/24", "y0 10.2.0.1/24")
    b = machine("b", "x1 10.1.0.2/24", "y1 10.2.0.2/24", ssh=("10.2.0.1", "10.2.0.2"))
    assert chosen(a, a, b) == (["y0", "y1"], "10.2.0.1")
    assert chosen(a, a, b, wanted=["x0", "x1"]) == (["x0", "x1"], "10.1.0.1")


def test_a_login_node_need_not_be_on_the_hosts_own_subnet():
    login = machine("login", "e 10.9.0.1/24")
    a = machine("a", "e 10.1.0.1/24", "ib0 10.5.0.1/16", ssh=("10.9.0.1", "10.1.0.1"))
    b = machine("b", "e 10.2.0.1/24", "ib0 10.5.0.2/16", ssh=("10.9.0.1", "10.2.0.1"))
    assert chosen(login, a, b) == (["ib0", "ib0"], "10.9.0.1")
    subnets = choose_network(login, [a, b], []).control_subnets
    assert subnets == ["10.1.0.0/24", "10.2.0.0/24", "10.9.0.0/24"]


def test_hosts_behind_a_router_work_but_not_behind_a_tunnel():
    a = machine("a", "e0 10.1.0.1/32")
    b = machine("b", "e1 10.2.0.1/32", ssh=("10.1.0.1", "10.2.0.1"))
    assert chosen(a, a, b) == (["e0", "e1"], "10.1.0.1")
    with pytest.raises(LaunchError) as caught:
        chosen(a, a, b._replace(ssh_route=("127.0.0.1", "127.0.0.1")))
    for part in ("have the address 172.17.0.1", "10.1.0.1/32 is missing on b", "e1 10.2.0.1/32"):
        assert part in str(caught.value)


def test_infiniband_is_not_shut_out():
    interfaces = [Interface("e", IPv4Interface("10.1.0.1/24"))]
    assert variables_for(interfaces, has_rdma=False)["UCX_NET_DEVICES"] == "e"
    assert "UCX_NET_DEVICES" not in variables_for(interfaces, has_rdma=True)
