"""Jobs on two and three hosts, which namespaces.py makes."""

import json
import os
import re
import signal
import sys

import numpy as np
import psutil
import pytest

import namespaces
from jobs import (
    BIN,
    KINDS,
    MPIS,
    PYTEST,
    ROOT,
    environment,
    eventually,
    finish,
    flags_for,
    python,
    run,
    run_program,
    start,
    thorough,
)
from namespaces import INTERFACES, SUBNET

pytestmark = pytest.mark.skipif(bool(namespaces.obstacle()), reason=str(namespaces.obstacle()))
each_kind = pytest.mark.parametrize("mpi", ["openmpi", thorough("mpich"), "no mpi"])
mpi_if_thorough = pytest.mark.parametrize("mpi", [*map(thorough, MPIS), "no mpi"])

# UCX can tell that the hosts are one machine, and would go round the network.
REALLY_SEPARATE = {"UCX_TLS": "tcp,self"}
READY = "rr.init()\nrr.barrier()\nopen(f'{os.environ[\"FOLDER\"]}/{rr.rank()}', 'w').close()\n"
SUM = "rr.init()\nprint(rr.allreduce(np.ones(1 << 18, int), op=rr.Sum)[-1])"
REDUCE_FOR_EVER = READY + "array = np.ones(1 << 18)\nwhile True: rr.allreduce_(array)"


@pytest.fixture
def hosts():
    """Afterwards no process of the job may be left on any."""
    with namespaces.Hosts() as made:
        yield made
        eventually(lambda: not made.processes())
        assert made.processes() == []


def launch(hosts, arguments, mpi="openmpi", origin="a", folder=ROOT, **variables):
    command = [
        *hosts.on(origin, folder),
        BIN / "ringrun",
        *hosts.ssh_flags,
        *flags_for(mpi),
        *arguments,
    ]
    return start(command, environment(mpi, **REALLY_SEPARATE, **variables))


def run_on(hosts, *arguments, **options):
    return finish(launch(hosts, *arguments, **options))


def launch_until_ready(hosts, tmp_path, layout, source, mpi, **variables):
    job = launch(hosts, ["-H", layout, *python(source)], mpi, FOLDER=str(tmp_path), **variables)
    ranks = sum(int(entry.partition(":")[2] or 1) for entry in layout.split(","))
    assert eventually(lambda: len(os.listdir(tmp_path)) == ranks), finish(job)
    return job


def last_lines(result):
    """ringrun's own, with which the output must end."""
    return re.search(r"(^ringrun: .*\n)+\Z", result.failed().stderr, re.MULTILINE)[0]


@pytest.mark.parametrize(
    ("mpi", "flags", "selection"),
    [
        thorough(
            "openmpi",
            ["-H", "a:2,b:2,c", "--mpi-args", "-map-by node"],
            "not (huge or disagreement or properties)",
        ),
        ("mpich", ["-H", "a,b:2"], "reductions or spreading or across_hosts"),
        ("no mpi", ["-H", "a,b:2"], "reductions or spreading or across_hosts"),
        thorough("no mpi", ["-H", "a,b:2", "-x", "RINGREDUCE_SHARED_MEMORY=0"], "not huge"),
    ],
)
def test_the_collectives_on_uneven_hosts(hosts, mpi, flags, selection):
    command = [
        *flags,
        "python",
        *PYTEST,
        "tests/core/ranks",
        "tests/training/ranks",
        "-k",
        selection,
    ]
    result = run_on(hosts, command, mpi, RINGREDUCE_TIMEOUT="120").succeeded()
    result.passed_on(5 if mpi == "openmpi" else 3)


@pytest.mark.parametrize("mpi", [thorough("openmpi"), "no mpi"])
def test_reducescatter_on_equal_hosts(hosts, mpi):
    tests = ["tests/core/ranks/test_exchanges.py", "-k", "reducescatter"]
    run_on(hosts, ["-H", "a:2,b:2", "python", *PYTEST, *tests], mpi).succeeded().passed_on(4)


TRAIN_AND_COUNT = f"""
    import json, socket
    # Two ranks of a host are not neighbours.
    rr.init(json.loads(os.environ["ORDER"]))
    rng = np.random.default_rng(0)
    x = rr.shard(rng.normal(size=(400, 3000)).astype(np.float32))
    y = np.tanh(x @ rng.normal(size=3000).astype(np.float32))
    params = [np.zeros(3000, np.float32), np.zeros((), np.float32)]
    opt = rr.DistributedOptimizer(rr.optim.SGD(params, lr=0.02, momentum=0.5))
    for _ in range(30):
        error = x @ params[0] + params[1] - y
        opt.step([x.T @ error / len(x), error.mean()], samples=len(x))

    def bytes_sent():
        rr.barrier()
        interface = {INTERFACES}.get(socket.gethostname(), "lo")
        count = int(open(f"/sys/class/net/{{interface}}/statistics/tx_bytes").read())
        rr.barrier()
        return count

    array = np.ones(32 << 20, np.int8)
    before = bytes_sent()
    assert (rr.allreduce_(array, op=rr.Sum) == rr.size()).all()
    sent = [(bytes_sent() - before) / array.nbytes]
    before = bytes_sent()
    assert (rr.reducescatter(array, op=rr.Max) == rr.size()).all()
    sent.append((bytes_sent() - before) / array.nbytes)
    found = rr.allgather_object([socket.gethostname(), sent, np.append(*params).tolist()])
    if rr.rank() == 0:
        print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def weights_on_one_host():
    result = run_program(TRAIN_AND_COUNT, 3, ORDER="null").succeeded()
    return json.loads(result.stdout)[0][2]


@each_kind
@pytest.mark.parametrize(
    ("layout", "order", "names"),
    [("a:2,b:2", [0, 2, 1, 3], "abab"), ("a,b:2,c", [1, 0, 2, 3], "babc")],
)
def test_training_and_the_bytes_sent(hosts, weights_on_one_host, mpi, layout, order, names):
    command = ["--no-tags", "-H", layout, *python(TRAIN_AND_COUNT)]
    result = run_on(hosts, command, mpi, ORDER=json.dumps(order)).succeeded()
    hostnames, shares, weights = zip(*json.loads(result.stdout), strict=True)
    assert "".join(hostnames) == names
    count = len(set(names))
    # A reducescatter has two levels only on equal hosts, and otherwise one ring of the 4 ranks.
    expected = [2 * (count - 1) / count, 1 / 2 if names == "abab" else 3 / 4]
    np.testing.assert_allclose(shares, [expected] * len(names), rtol=0.05)
    assert weights == weights[:1] * len(names)
    assert np.abs(weights_on_one_host).max() > 0.01
    np.testing.assert_allclose(weights[0], weights_on_one_host, rtol=0, atol=1e-6)


@each_kind
def test_every_rank_gets_the_text_the_interpreter_and_the_network(hosts, mpi, tmp_path):
    texts = ["a b", "", ":", "$(touch x)", "`touch x`", 'it\'s "so"\n', "--mca", "-np", "é", "*"]
    large = os.urandom(45_000).hex()
    source = """if True:
        import json, os, socket, sys, ringreduce as rr
        rr.init()
        names = ["TEXT", "GIVEN", "LARGE1", "LARGE2", "LARGE3", "CUDA_VISIBLE_DEVICES"]
        names += ["NCCL_SOCKET_IFNAME", "HOROVOD_RANK", "HOROVOD_LOCAL_SIZE"]
        seen = [socket.gethostname(), sys.argv[1:], sys.prefix, *map(os.environ.get, names)]
        open(f"{rr.rank()}.json", "w").write(json.dumps(seen))
    """
    folder = tmp_path / "a $folder"
    folder.mkdir()
    (tmp_path / "hostfile").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nb slots=2\r\nc\r\n")
    text = " ".join(texts)
    flags = ["--hostfile", tmp_path / "hostfile", "-x", f"GIVEN={text}"]
    larges = {
        f"LARGE{n}": "".join(np.random.default_rng(n).permutation([*large])) for n in (1, 2, 3)
    }
    # The launcher's host has no rank.
    variables = {"TEXT": text, "CUDA_VISIBLE_DEVICES": "7", "PATH": "/usr/bin:/bin", **larges}
    command = [*flags, "python", "-c", source, *texts]
    (notice,) = (
        run_on(hosts, command, mpi, folder=folder, **variables).succeeded().stderr.splitlines()
    )
    assert "CUDA_VISIBLE_DEVICES applies to this host only" in notice
    assert sorted(os.listdir(folder)) == ["0.json", "1.json", "2.json"]
    for rank, (host, neighbours) in enumerate([("b", "2"), ("b", "2"), ("c", "1")]):
        place = [f"={INTERFACES[host]}", str(rank), neighbours]
        expected = [host, texts, sys.prefix, text, text, *larges.values(), None, *place]
        assert json.loads((folder / f"{rank}.json").read_text()) == expected


def test_what_a_host_lacks_is_named_before_anything_starts(hosts, tmp_path):
    hosts.shell("b", f"mount -t tmpfs none {BIN}")
    hosts.shell("c", f"mount -t tmpfs none {tmp_path.parent}")
    hosts.shell("c", f"mkdir {tmp_path.parent}/other")
    command = ["-H", "a,b,c,absent", "python", "-c", "print('started')"]
    result = run_on(hosts, command, folder=tmp_path)
    python_, folder, unreachable = last_lines(result).splitlines()
    assert f"host b cannot run {sys.executable}" in python_
    assert f"host c cannot use the folder {tmp_path}" in folder
    assert "host absent cannot be reached" in unreachable
    assert result.stdout == ""


@pytest.mark.parametrize("srun_works", [True, False])
def test_slurms_nodes_are_surveyed_through_srun(hosts, tmp_path, srun_works):
    ssh = f"ssh -p {namespaces.PORT} -i {hosts.key} -o StrictHostKeyChecking=no"
    script = f'exec {ssh} "${{4#--nodelist=}}" "$9"' if srun_works else "exit 1"
    (tmp_path / "srun").write_text(f"#!/bin/sh\n{script}")
    (tmp_path / "srun").chmod(0o755)
    source = """
        from ringreduce.launch.request.options import LaunchOptions
        from ringreduce.launch.plan import plan_job
        print(plan_job(LaunchOptions(), ["true"], os.environ).cluster.variables_by_address().keys())
    """
    allocation = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,c"}
    env = environment(PATH=f"{tmp_path}:{os.environ['PATH']}", **allocation)
    chosen = run([*hosts.on("a"), *python(source)], env).succeeded().stdout
    assert re.findall(r"[\d.]+", chosen) == ["10.77.0.1", "10.77.0.3"] * srun_works
    command = [*hosts.on("a"), BIN / "ringrun", "--no-mpi", "--no-tags", *python(SUM)]
    result = run(command, env)
    assert result.stdout == "2\n2\n" if srun_works else "srun exited with status 1" in result.stderr


def test_a_strict_choice_about_one_hosts_key_stands(hosts):
    with open(hosts.folder / "ssh_config", "a") as config:
        config.write("Host c\nStrictHostKeyChecking yes\n")
    (problem,) = last_lines(run_on(hosts, ["-H", "b,c", "true"])).splitlines()
    assert "host c cannot be reached (Host key verification failed" in problem


@each_kind
def test_a_firewall_that_lets_only_ssh_through(hosts, mpi):
    hosts.shell("c", "ip rule add to 10.77.0.1 prohibit")
    hosts.shell("c", f"ip rule add to 10.77.0.1 ipproto tcp sport {namespaces.PORT} lookup main")
    result = run_on(hosts, ["-H", "a,b,c", "--start-timeout", 6, *python(SUM)], mpi)
    assert "host c cannot connect to this one, at 10.77.0.1" in last_lines(result)


def test_a_host_that_never_answers(hosts):
    # Its address is known, so nothing says that it is unreachable.
    known = f"{namespaces.ADDRESSES['absent']} lladdr 02:00:00:00:00:01 dev {INTERFACES['a']}"
    hosts.shell("a", f"ip neighbour add {known}")
    result = run_on(hosts, ["-H", "a,absent", "--start-timeout", 1, "true"])
    assert "host absent did not answer within 1 s" in last_lines(result)


@each_kind
def test_a_subnet_can_be_given(hosts, mpi):
    for number, name in enumerate("ab", 1):
        hosts.shell(
            name, f"ip link add link {INTERFACES[name]} fast{number} type macvlan mode bridge"
        )
        hosts.shell(name, f"ip address add 10.88.0.{number}/24 dev fast{number}")
        hosts.shell(name, f"ip link set fast{number} up")
    source = """
        rr.init()
        rr.allreduce(np.ones(1 << 20))
        print(open(f"/sys/class/net/fast{rr.rank() + 1}/statistics/tx_bytes").read(), end="")
    """
    flags = ["--no-tags", "-H", "a,b", "--network-interface", "10.88.0.0/16"]
    result = run_on(hosts, [*flags, *python(source)], mpi).succeeded()
    assert [int(count) > 4 << 20 for count in result.stdout.split()] == [True, True]


@pytest.mark.parametrize("mpi", KINDS)
def test_hosts_whose_addresses_have_a_mask_of_32(hosts, mpi):
    for name in "ab":
        address, device = namespaces.ADDRESSES[name], f"dev {INTERFACES[name]}"
        hosts.shell(name, f"ip address add {address}/32 {device}")
        hosts.shell(name, f"ip address del {address}/24 {device}")
        hosts.shell(name, f"ip route add {SUBNET} {device}")
    assert (
        run_on(hosts, ["--no-tags", "-H", "a,b", *python(SUM)], mpi).succeeded().stdout == "2\n2\n"
    )


def test_ranks_listen_only_on_the_chosen_network_and_the_secret_is_on_no_command_line(
    hosts, tmp_path
):
    source = f"print(os.environ['RINGREDUCE_SECRET'])\n{READY}time.sleep(600)"
    job = launch_until_ready(hosts, tmp_path, "a,b:2", source, "no mpi")
    secret, commands = job.stdout.readline().split()[1], hosts.processes()
    listening = {name: hosts.shell(name, "ss -Hltn") for name in "ab"}
    psutil.Process(job.pid).children()[0].terminate()
    finish(job)
    assert not any(secret in command for command in commands)
    for name, lines in listening.items():  # Each has sshd and a rank, and ringrun or another rank.
        assert re.findall(r"(\S+):\d+ ", lines) == [namespaces.ADDRESSES[name]] * 3


@each_kind
def test_a_handler_on_another_host_gets_its_time(hosts, mpi, tmp_path):
    source = """if True:
        import signal
        def save(*_):
            time.sleep(2)
            print(rr.allreduce(1, op=rr.Sum))
            sys.exit()
        signal.signal(signal.SIGTERM, save)\n"""
    job = launch_until_ready(hosts, tmp_path, "b,c", source + READY + "time.sleep(600)", mpi)
    psutil.Process(job.pid).children()[0].terminate()
    result = finish(job, 120)
    assert (result.status, sorted(result.stdout.splitlines())) == (143, ["[0] 2", "[1] 2"])


@pytest.mark.parametrize("way", ["variables", thorough("torchrun")])
def test_hosts_that_are_started_by_hand(hosts, way):
    """As on Debian, the first host takes its own name for a loopback address."""
    hosts.shell("a", "echo 127.0.1.1 a > /run/hosts; mount --bind /run/hosts /etc/hosts")
    hosts.shell("a", f"ip route add default dev {INTERFACES['a']}")
    jobs = []
    for rank, name in enumerate("ab"):
        words = [f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=a", "MASTER_PORT=29500"]
        if way == "torchrun":
            words = [BIN / "torchrun", "--nnodes=2", f"--node-rank={rank}", "--master-addr=a"]
            words += ["--no-python"]
        jobs.append(start([*hosts.on(name), *words, *python(SUM)]))
    assert [result.succeeded().stdout for result in [finish(job) for job in jobs]] == ["2\n"] * 2


def test_a_network_that_cannot_work_is_refused_with_what_was_tried(hosts):
    message = last_lines(run_on(hosts, ["-H", "a,b", "--network-interface", "eth0", "true"]))
    assert "eth0 matches nothing on b" in message
    assert "b has docker0 172.17.0.1/16, ens5 10.77.0.2/24" in message
    flags = ["-H", "a,b", "--network-interfaces", f"docker0,{SUBNET}", "true"]
    assert "several hosts have the address 172.17.0.1" in last_lines(run_on(hosts, flags))


@each_kind
def test_the_last_output_of_other_hosts_is_not_lost(hosts, mpi):
    result = run_on(hosts, ["-H", "b,c", "seq", 200_000], mpi).succeeded()
    assert result.stdout.count("\n") == 400_000
    assert result.stderr == ""


@each_kind
def test_the_first_failure_is_named_last(hosts, mpi):
    source = "rr.init()\nif rr.rank() == 2: raise KeyError('label')\nrr.barrier()"
    result = run_on(hosts, ["-H", "a,b,c", *python(source)], mpi)
    assert result.status == 1
    assert last_lines(result) == (
        "ringrun: rank 2 on c failed first: it exited with status 1. Its last message:\n"
        "ringrun:   KeyError: 'label'\n"
    )


@mpi_if_thorough
def test_a_cut_link(hosts, mpi, tmp_path):
    job = launch_until_ready(hosts, tmp_path, "a,b:2", REDUCE_FOR_EVER, mpi, RINGREDUCE_TIMEOUT="5")
    hosts.cut_link("b")
    message = last_lines(finish(job, 60))
    assert "StallError: rank 0 on a gave up after 5 s in allreduce" in message
    assert re.search("rank [12] on b does not answer", message)
    assert "host b can no longer be reached" in message
    assert eventually(lambda: not any("allreduce_" in each for each in hosts.processes("b")))
    hosts.kill("b")  # its MPI daemon is left waiting for the link


@mpi_if_thorough
@pytest.mark.thorough
def test_a_cut_link_ends_ranks_on_both_sides_even_if_none_waits(hosts, mpi, tmp_path):
    hosts.shell("b", "echo 4 > /proc/sys/net/ipv4/tcp_retries2")  # TCP gives up in 6 s, not 900
    source = READY + "time.sleep(600)"
    job = launch_until_ready(hosts, tmp_path, "a,b", source, mpi, RINGREDUCE_TIMEOUT="4")
    hosts.cut_link("b")
    assert "nothing has come from host b for" in last_lines(finish(job, 60))


@each_kind
def test_a_killed_host(hosts, mpi, tmp_path):
    job = launch_until_ready(
        hosts, tmp_path, "a,b,c", REDUCE_FOR_EVER, mpi, RINGREDUCE_TIMEOUT="20"
    )
    hosts.kill("c")
    assert "host c can no longer be reached" in last_lines(finish(job, 90))


@each_kind
@pytest.mark.parametrize(
    ("victim", "blow"),
    [("ringrun", signal.SIGINT), ("ringrun", signal.SIGKILL), ("spawner", signal.SIGKILL)],
)
def test_no_rank_outlives_the_launcher_on_any_host(hosts, mpi, victim, blow, tmp_path):
    source = "import signal\nsignal.signal(signal.SIGTERM, signal.SIG_IGN)\n" + READY
    source += "time.sleep(600 * rr.rank())\nrr.barrier()"
    job = launch_until_ready(hosts, tmp_path, "a,b", source, mpi)
    (ringrun,) = psutil.Process(job.pid).children()
    (ringrun if victim == "ringrun" else ringrun.children()[-1]).send_signal(blow)
    finish(job, 60).failed()


@each_kind
def test_run_needs_no_shared_files(hosts, mpi):
    source = f"""
        import socket
        def work(data, offset):
            rr.init()
            return socket.gethostname(), rr.allreduce(data.sum() + offset, op=rr.Sum), data[::-1]
        data = np.arange(300_000)
        options = dict(hosts="b,c", ssh_port={namespaces.PORT}, ssh_identity_file="{hosts.key}")
        options["no_mpi"] = {mpi == "no mpi"}
        for host, total, back in rr.run(work, (data,), dict(offset=1), **options):
            print(host, total == 2 * data.sum() + 2, (back == data[::-1]).all())
    """
    result = run([*hosts.on("a"), *python(source)], environment(mpi, **REALLY_SEPARATE))
    assert result.succeeded().stdout == "b True True\nc True True\n"


def doctor(hosts, layout, mpi="openmpi", seconds=20):
    return run_on(hosts, ["-H", layout, "ringreduce", "doctor", "--timeout", seconds], mpi)


@mpi_if_thorough
def test_the_doctor_passes_a_healthy_cluster(hosts, mpi):
    report = doctor(hosts, "a:2,b,c", mpi).succeeded().stdout
    assert re.search(r"host +a +b, c\n.*\* ranks +2 +1\n", report)
    links = re.findall(r"link between (\w and \w): [\d.]+ Gbit/s", report)
    assert sorted(links) == ["a and b", "a and c", "b and c"]
    for part in ("allreduce within a: ", "over all hosts: ", "by shared memory and "):
        assert part in report
    assert report.endswith("no fault found\n")


@pytest.mark.parametrize(
    ("mpi", "host", "damage", "fault"),
    [
        ("openmpi", "c", "mount -o remount,size=64k /dev/shm", "/dev/shm is full or missing on c"),
        thorough(
            "no mpi", "b", "ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:01 dev ens5", "b and c"
        ),
        ("no mpi", "b", "ip route add unreachable 10.77.0.3", "no route between b and c"),
        thorough("mpich", "b", "ip route add unreachable 10.77.0.3", "no route between b and c"),
        thorough(
            "openmpi",
            "b",
            "ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:01 dev ens5",
            "b and c",
        ),
        thorough(
            "mpich",
            "b",
            "ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:01 dev ens5",
            "(b and c|c and b)",
        ),
    ],
)
def test_the_doctor_says_where(hosts, mpi, host, damage, fault):
    hosts.shell(host, damage)
    assert re.search(f"fault: .*{fault}.* Fix: ", last_lines(doctor(hosts, "a,b,c", mpi, 5)))


@pytest.mark.parametrize("mpi", ["openmpi", "no mpi"])
def test_the_network_benchmark(hosts, mpi):
    command = ["--no-tags", "-H", "a,b", "ringreduce", "bench", "network", "--bytes=1M", "--json"]
    (row,) = json.loads(run_on(hosts, command, mpi).succeeded().stdout)["rows"]
    assert (row["hosts"], row["wrong"]) == (2, 0)
    assert row["link_gbit_s"] == pytest.approx(8 * 2**20 / row["time_us"] / 1e3)
