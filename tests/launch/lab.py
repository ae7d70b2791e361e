"""Test hosts with real sshd, on a network of their own with no route out.

Each has its own network, processes, host name, users, home and Ray folder. They share the rest of the disk.
"""

import ctypes
import itertools
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.launch.processes import gone, matching
from tests.support.outside import missing

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
STAY_HERE = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true", "UV_OFFLINE": "1"}
HOSTS_OWN = ("sshd", "sshd-session", "cat")
CLONE_NEWNET = 0x40000000

# The host's first process. When its stdin closes it ends, and the kernel ends all the others.
INIT = """
set -e
hostname "$1"
mkdir -p -m 700 /tmp/graft-0
mount -t tmpfs -o mode=700 none /tmp/graft-0
mount -t tmpfs none /run && mkdir /run/sshd
mount --bind passwd /etc/passwd && mount --bind hosts /etc/hosts
ip link set lo up && ip link add eth0 address "$6" type veth peer name "$5" netns "/proc/self/fd/$3"
ip address add "$2/24" dev eth0 && ip link set eth0 up
"$4" -f "$PWD/sshd_config" -E "$PWD/sshd.log"
echo up
cat >/dev/null
"""


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_name(f"{path.name}.pub").read_text(encoding="utf-8")


class LabHost:
    def __init__(self, lab, name, ip, keys, variables):
        self.lab, self.name, self.ip, self.folder = lab, name, ip, lab.folder / name
        self.home, self.init = self.folder / "home", None
        self.home.mkdir(parents=True)
        self.public_key = make_key(self.folder / "host_key")
        variables = STAY_HERE | variables
        settings = {
            "HostKey": self.folder / "host_key",
            "AuthorizedKeysFile": self.folder / "%u.keys",
            "PermitRootLogin": "yes",
            "PasswordAuthentication": "no",
            "StrictModes": "no",
            "KexAlgorithms": "curve25519-sha256",  # the default takes far more CPU
            "SetEnv": " ".join(f"'{name}={value}'" for name, value in variables.items()),
        }
        users = [f"{user}:*:0:0::{self.home}:/bin/bash" for user in keys] + ["sshd:*:100:65534::/run/sshd:/bin/false"]
        files = {
            "sshd_config": "\n".join(f"{key} {value}" for key, value in settings.items()),
            "passwd": "\n".join(users),
            "hosts": f"127.0.0.1 localhost\n{ip} {name}",
            **{f"{user}.keys": key for user, key in keys.items()},
        }
        for file, text in files.items():
            (self.folder / file).write_text(f"{text}\n", encoding="utf-8")

    def boot(self):
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        port = f"{self.name}-{next(self.lab.numbers)}"  # the last boot's may not have gone yet
        mac = f"02:00:00:00:00:{int(self.ip.rpartition('.')[2]):02x}"  # peers remember it
        self.init = subprocess.Popen(
            [*unshare, "bash", "-c", INIT, "init", self.name, self.ip, str(self.lab.network), SSHD, port, mac],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self.lab.network],
        )
        assert self.init.stdout.readline() == b"up\n"
        subprocess.run(["ip", "link", "set", port, "master", "lab", "up"], check=True)
        return self

    def power_off(self):
        if self.init:
            self.init.communicate()
            self.init = None

    def reboot(self):
        self.power_off()
        self.boot()

    def change_key(self):
        """Gives sshd a new host key, and leaves all else running."""
        (self.folder / "host_key").unlink()
        self.public_key = make_key(self.folder / "host_key")
        [first] = psutil.Process(self.init.pid).children()
        for sshd in matching(first.children(), lambda process: "[listener]" in " ".join(process.cmdline())):
            sshd.send_signal(signal.SIGHUP)

    def processes(self):
        """All that was started over SSH and lives on, with pids as this process sees them."""
        family = psutil.Process(self.init.pid).children(recursive=True)[1:] if self.init else []
        return matching(family, lambda process: process.name() not in HOSTS_OWN and not gone(process))


class Lab:
    def __init__(self, folder, network):
        self.folder, self.network, self.hosts, self.numbers = folder, network, [], itertools.count()
        self.home = folder / "it's $(my) 100% home"
        (self.home / "bin").mkdir(parents=True)
        self.public_key = make_key(folder / "key")
        (folder / "known_hosts").touch()
        config = f"IdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\n"
        (folder / "ssh_config").write_text(config, encoding="utf-8")
        # ssh finds the user's files through /etc/passwd, whatever HOME is.
        ssh = self.home / "bin" / "ssh"
        ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n', encoding="utf-8")
        ssh.chmod(0o755)

    def add_host(self, keys=None, ip=None, **variables):
        """By default the user can log in to it, and knows its key. `keys` gives other users' public keys."""
        name, ip = f"h{len(self.hosts)}", ip or f"10.7.0.{10 + len(self.hosts)}"
        self.hosts.append(host := LabHost(self, name, ip, keys or {"root": self.public_key}, variables))
        if not keys:
            with (self.folder / "known_hosts").open("a", encoding="utf-8") as known:
                known.write(f"{ip} {host.public_key}")
        return host.boot()

    def processes(self):
        return [process for host in self.hosts for process in host.processes()]


@contextmanager
def open_lab(folder):
    """Moves this thread, and whatever it then starts, onto the lab's network, with a home and an `ssh` of its own."""
    libc = ctypes.CDLL(None)
    if sys.platform != "linux" or not (SSHD and shutil.which("ip")):
        missing("sshd (openssh-server) and ip (iproute2)")
    with ExitStack() as stack:
        outside = stack.enter_context(open("/proc/thread-self/ns/net", "rb"))
        if libc.unshare(CLONE_NEWNET):
            missing("root, to make network namespaces")
        stack.callback(libc.setns, outside.fileno(), CLONE_NEWNET)
        # A bridge without an address of its own takes a port's, so it could change as hosts come and go.
        bridge = "link add lab address 02:00:00:00:01:01 type bridge"
        commands = f"link set lo up\n{bridge}\naddress add 10.7.0.1/24 dev lab\nlink set lab up\n"
        subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
        lab = Lab(folder, stack.enter_context(open("/proc/thread-self/ns/net", "rb")).fileno())
        stack.callback(lambda: [host.power_off() for host in lab.hosts])
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("HOME", str(lab.home))
        patch.setenv("PATH", str(lab.home / "bin"), prepend=os.pathsep)
        yield lab
