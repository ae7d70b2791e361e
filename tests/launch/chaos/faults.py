"""The faults. Each strikes a running job, and returns a pattern for what its log must then say."""

import ctypes
import os
import threading

from tests.launch.chaos.job import SAVE_EVERY
from tests.launch.processes import gone, until

PTRACE_CONT, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_ALL = 7, 0x4206, 0x4207, 0x40000000


def killed_worker(job, host):
    job.worker(host).kill()
    return f"Host {host} died of signal 9"


def frozen_worker(job, host):
    job.worker(host).suspend()
    return f"Host {host} froze"


def sigterm_to_worker(job, host):
    job.worker(host).terminate()
    return f"Host {host} got SIGTERM"


def sigterm_to_driver(job, _):
    job.driver().terminate()
    return "Stopped after step \\d+, which is saved"


def kill_during_save(job, host):
    worker = job.worker(host)
    while True:
        [folder] = job.until(job.saves_under_way)
        worker.suspend()
        if job.saves_under_way() == [folder]:
            worker.kill()
            return f"Host {host} died of signal 9"
        worker.resume()  # too late for this one


def kill_during_restart(job, host):
    (first := job.worker(host)).kill()
    job.until(lambda: gone(first))
    job.until(lambda: job.workers(host))[0].kill()
    return f"Host {host} died of signal 9"


def stalled_step(job, host):
    """Halts the main thread alone, as a debugger does, so the heartbeat goes on unless it held Python's lock."""
    pid, held, ptrace = job.worker(host).pid, threading.Event(), ctypes.CDLL(None).ptrace

    def hold():
        assert ptrace(PTRACE_SEIZE, pid, None, None) == 0
        while True:
            until(lambda: job.step % SAVE_EVERY, pause=0.01)  # a save has a far longer limit
            ptrace(PTRACE_INTERRUPT, pid, None, None)
            os.waitpid(pid, WAIT_FOR_ALL)
            if job.step % SAVE_EVERY:
                break
            ptrace(PTRACE_CONT, pid, None, None)
        held.set()
        while os.WIFSTOPPED(os.waitpid(pid, WAIT_FOR_ALL)[1]):  # its parent learns of its death only after this
            pass

    threading.Thread(target=hold, daemon=True).start()
    job.until(held.is_set)
    return f"stalled: it made no progress|Host {host} froze"


def lost_node(job, host):
    """With host 0 go Ray's head and the driver."""
    job.tpu.hosts[host].reboot()
    return "Host 1 was lost|The cluster was lost"


def preempted_slice(job, _):
    job.tpu.preempt()
    return "The cluster was lost.*preempted"


def killed_driver(job, _):
    job.driver().kill()
    return "The driver died"


def killed_controller(job, _):
    """The command goes too, as when a laptop's battery runs out, and the user runs it again."""
    controller = job.until(job.controller)
    job.command.kill()
    job.command.wait()
    controller.kill()
    job.start()
