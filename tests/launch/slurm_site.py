"""Debian's Slurm with two nodes, run from a folder, in namespaces with no route out that end with the test."""

import os
import secrets
import shlex
import shutil
import subprocess
from contextlib import contextmanager

from tests.launch.processes import until
from tests.support.outside import missing

NAMESPACES = {"net": "net", "uts": "uts", "mount": "mnt", "pid": "pid_for_children"}
NODES = {"first": "127.0.0.2", "second": "127.0.0.3"}
SETTINGS = """
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
KillWait=120
DefMemPerCPU=1500
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=first Port=6820 CPUs=2 RealMemory=4000
NodeName=second Port=6821 CPUs=2 RealMemory=4000
PartitionName=batch Nodes=ALL Default=YES MaxTime=12:00:00 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 DefMemPerNode=1000
"""
START = """
ip link set lo up && mount --bind hosts /etc/hosts && hostname login || exit
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, the resolver tells Slurm that there is no IPv4
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
for node in first second; do unshare --uts sh -c 'hostname $0 && exec slurmd -D -N $0' $node & done
echo started
read -r _
"""


class Site:
    def __init__(self, folder, process):
        self.folder, self.process, self.path = folder, process, os.environ["PATH"]

    def on_login_node(self, *command):
        spaces = [f"--{kind}=/proc/{self.process.pid}/ns/{file}" for kind, file in NAMESPACES.items()]
        variables = [f"SLURM_CONF={self.folder}/slurm.conf", f"PATH={self.path}"]
        return ["nsenter", *spaces, "--wd=.", "env", *variables, *map(str, command)]

    def programs(self):
        """A folder of Slurm's programs that work from outside the namespaces."""
        (folder := self.folder / "bin").mkdir()
        for name in ("sbatch", "sinfo", "squeue", "scancel", "scontrol"):
            (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(self.on_login_node(name))} "$@"', encoding="utf-8")
            (folder / name).chmod(0o755)
        return folder

    def ask(self, *command):
        done = subprocess.run(self.on_login_node(*command), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


@contextmanager
def slurm_site(folder):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "unshare", "ip"))):
        missing("root, and Debian's slurm-wlm, munge and iproute2")
    hosts = {"localhost login": "127.0.0.1", **NODES}
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()), encoding="utf-8")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder), encoding="utf-8")
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    unshare = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
    environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*unshare, "bash", "-c", START], cwd=folder, env=environment, **pipes) as process:
        assert process.stdout.readline() == b"started\n"
        site = Site(folder, process)
        until(lambda: site.ask("sinfo", "--noheader", "--partition=batch", "--format=%D %T") == "2 idle", 300, 0.3)
        yield site
