"""Hosts for the tests, made of namespaces on this machine, each with a real sshd.

They reach only each other. As in real clusters, their interfaces have different names, and each
has a Docker bridge with the same address. To try something by hand, as root:

    python tests/helpers/namespaces.py --rate 1gbit -- ringrun -p 2222 -i KEY -H a:2,b:2 ...

runs a command on host a, with the key's path in place of KEY.
"""

import argparse
import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

INTERFACES = {"a": "eth0", "b": "ens5", "c": "enp3s0"}
MORE_HOSTS = dict.fromkeys("defgh", "eth0")
_NAMES = [*INTERFACES, "absent", *MORE_HOSTS]
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(_NAMES, 1)}
SUBNET = "10.77.0.0/24"
PORT = 2222

_SERVICES = ("sh", "cat", "sshd", "sshd-session")
_TOOLS = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_BOOT = """
    hostname $NAME
    mount -t tmpfs none /dev/shm
    mount -t tmpfs none /run
    mkdir /run/sshd /run/tmp  # Open MPI names its files by process id, which hosts repeat
    mount --bind hosts /etc/hosts
    mount --bind ssh_config /etc/ssh/ssh_config
    ip link set lo up
    ip link add docker0 type veth peer name container0
    ip address add 172.17.0.1/16 dev docker0
    ip link set docker0 up
    ip link set container0 up
    echo waiting; read plugged_in
    ip address add $ADDRESS/24 dev $INTERFACE
    ip link set $INTERFACE up
    mount -t sysfs none /sys
    $SSHD -f /dev/null -h "$PWD/key" -o ListenAddress=$ADDRESS:$PORT -o StrictModes=no \
        -o AuthorizedKeysFile="$PWD/key.pub" -o PasswordAuthentication=no \
        -o SetEnv="HOME=$PWD TMPDIR=/run/tmp"
    until [ -s /run/sshd.pid ]; do sleep 0.02; done
    until grep -q up /sys/class/net/$INTERFACE/operstate; do sleep 0.02; done
    echo ready; cat  # the shell adopts orphans, and the host ends with it
"""


def obstacle():
    """Why namespaces cannot be made here, if they cannot."""
    if os.geteuid() != 0:
        return "making hosts needs root"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "namespaces are not allowed here"
    return None


class Hosts(contextlib.ExitStack):
    def __init__(self, interfaces=INTERFACES):
        super().__init__()
        self._interfaces = interfaces
        for tool in ("sshd", "ssh", "ip", "nsenter"):
            assert shutil.which(tool, path=_TOOLS), (
                f"making hosts needs {tool}. Install openssh-server and iproute2."
            )
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.key = self.folder / "key"
        self.ssh_flags = ["-p", PORT, "-i", self.key]
        self._inits = {}
        try:
            self._write_files()
            self._switch = self._start(["--net"], "echo ready; exec cat")
            self._on_switch("ip link add bridge0 type bridge; ip link set bridge0 up")
            for name in interfaces:
                self._boot(name)
        except BaseException:
            self.close()
            raise

    def on(self, name, folder=None):
        """What to put before a command to run it on that host."""
        enter = ["nsenter", "--target", self._inits[name].pid, "--all"]
        return [*enter, f"--wdns={folder or os.getcwd()}", "env", "TMPDIR=/run/tmp"]

    def shell(self, name, script):
        return _check([*self.on(name), "sh", "-ec", script])

    def cut_link(self, name):
        self._on_switch(f"ip link set to-{name} nomaster")

    def mend_link(self, name):
        self._on_switch(f"ip link set to-{name} master bridge0")

    def kill(self, name):
        self._inits[name].kill()

    def limit_rate(self, rate):
        for name, interface in self._interfaces.items():
            self.shell(
                name, f"tc qdisc add dev {interface} root tbf rate {rate} burst 256k latency 20ms"
            )

    def processes(self, *names):
        """The command lines of what runs on those hosts, or on all, but their own services."""
        found = []
        for process in psutil.process_iter():
            for name in names or self._interfaces:
                with contextlib.suppress(psutil.Error, OSError):
                    spaces = (f"/proc/{each.pid}/ns/pid" for each in (process, self._inits[name]))
                    if os.path.samefile(*spaces) and process.name() not in _SERVICES:
                        found.append(" ".join(process.cmdline()))
        return list(filter(None, found))

    def _write_files(self):
        _check(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key])
        lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (self.folder / "ssh_config").write_text(
            f"UserKnownHostsFile {self.folder}/known_hosts\nKexAlgorithms curve25519-sha256\n"
        )

    def _boot(self, name):
        kinds = ["--net", "--uts", "--mount", "--ipc", "--pid", "--kill-child", "--mount-proc"]
        variables = {"NAME": name, "ADDRESS": ADDRESSES[name], "INTERFACE": self._interfaces[name]}
        sshd = shutil.which("sshd", path=_TOOLS)
        host = self._start(kinds, _BOOT, PORT=str(PORT), SSHD=sshd, **variables)
        (self._inits[name],) = psutil.Process(host.pid).children()
        self._on_switch(
            f"ip link add to-{name} type veth peer name {self._interfaces[name]} netns {host.pid};"
            f"ip link set to-{name} master bridge0 up"
        )
        host.stdin.write(b"\n")
        _expect_line(host)

    def _start(self, kinds, script, **variables):
        process = subprocess.Popen(
            ["unshare", *kinds, "sh", "-ec", script],
            env={"PATH": _TOOLS, **variables},
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.enter_context(process)
        self.callback(process.kill)
        _expect_line(process)
        return process

    def _on_switch(self, script):
        _check(["nsenter", "--target", self._switch.pid, "--net", "sh", "-ec", script])


def _expect_line(process):
    assert select.select([process.stdout], [], [], 60)[0]
    assert process.stdout.readline(), "a host did not boot"


def _check(command):
    return subprocess.check_output(list(map(str, command)), env={"PATH": _TOOLS}, text=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", help="of each host's link, as tc writes it")
    parser.add_argument("--eight", action="store_true", help="make hosts a to h")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    if obstacle():
        sys.exit(obstacle())
    with Hosts(INTERFACES | (MORE_HOSTS if given.eight else {})) as hosts:
        if given.rate:
            hosts.limit_rate(given.rate)
        command = [hosts.key if word == "KEY" else word for word in given.command]
        sys.exit(subprocess.call(list(map(str, [*hosts.on("a"), *command]))))
