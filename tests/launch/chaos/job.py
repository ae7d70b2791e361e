"""`graft train --cluster` on a pretend v4-16, as a user runs it and as a fault finds it."""

import subprocess
from contextlib import suppress

import psutil

from graft.core.storage import locate
from graft.launch.control.job_state import ControllerState
from graft.launch.control.log import LogReader
from tests.launch.processes import gone, matching, named, until
from tests.support.command import GRAFT

SAVE_EVERY = 4  # steps


class ChaosJob:
    def __init__(self, tpu, config, out, cluster_file):
        self.tpu, self.out = tpu, out
        self.arguments = [*GRAFT, "train", config, out, "--cluster", cluster_file]
        self.transcript = out.with_name("transcript.txt")
        self.command = None

    def start(self):
        """Starts the job, or attaches to it."""
        with self.transcript.open("ab") as said:
            self.command = subprocess.Popen(self.arguments, stdout=said, stderr=said)

    def until(self, condition, pause=0.01):
        """Fails at once if the job ends first."""

        def checked():
            assert self.command.poll() is None, self.transcript.read_text(encoding="utf-8")[-6000:]
            return condition()

        return until(checked, seconds=900, pause=pause)

    @property
    def step(self):
        file = self.out / "metrics.jsonl"
        return file.read_bytes().count(b"\n") if file.exists() else 0

    def saves_under_way(self):
        """Folders that are being pruned are marked too, but they are older than a whole one."""
        folders = sorted(self.out.glob("checkpoints/*"), key=lambda folder: int(folder.name))
        return [folder for folder in folders[-1:] if not (folder / "manifest.json").exists()]

    def log(self):
        return LogReader(locate(self.out)).new_lines()

    def workers(self, host):
        return named("graft-worker", self.tpu.hosts[host].processes())

    def worker(self, host):
        [worker] = self.until(lambda: self.workers(host))  # never two: only one process can hold a host's chips
        return worker

    def driver(self):
        [driver] = matching(self.tpu.hosts[0].processes(), _is_driver)
        return driver

    def controller(self):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(ControllerState.read(locate(self.out)).pid)
            return None if gone(process) else process

    def local_processes(self):
        """All that the commands have started on this machine, known by the home that the lab gave them."""
        found = [process for process in psutil.process_iter(["environ"]) if process != psutil.Process()]
        return [process for process in found if (process.info["environ"] or {}).get("HOME") == str(self.tpu.lab.home)]


def _is_driver(process):
    return process.name().startswith("python") and "graft.launch.control.driver" in process.cmdline()
