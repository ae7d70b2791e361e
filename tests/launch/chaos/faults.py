"""The faults. Each strikes a running job, and returns a pattern for what its log must then say.

A fault that does not stop training returns None. It strikes together with one that does.
"""

import ctypes
import os
import threading

from tests.launch.chaos.job import SAVE_EVERY
from tests.launch.processes import gone, until
from tests.support.servers.tpu import ANY_ZONE, FAILS_TO_START, INTERNAL_ERROR, NO_CAPACITY, QUEUED, QUOTA_IN_USE, Fate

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


def endless_repair(job, _):
    job.tpu.only.node["state"] = "REPAIRING"
    for host in reversed(job.tpu.hosts):
        host.power_off()
    return "The hosts do not answer.*REPAIRING"


def orphaned_slice(job, _):
    """The slice deletes itself while it has no controller, and the user comes back."""
    _kill_controller(job)
    job.tpu.remove_by_hand([None])
    job.start()
    return "The cluster was lost"


def killed_controller(job, _):
    """The command goes too, as when a laptop's battery runs out, and the user runs it again."""
    _kill_controller(job)
    job.start()


def api_errors(job, _):
    job.tpu.faults += [14, 13]


def changed_host_key(job, host):
    job.tpu.hosts[host].change_key()


def brief_repair(job, _):
    job.tpu.only.repairs = 1


def request_fails_to_start(job, _):
    _next_request(job, Fate(FAILS_TO_START, INTERNAL_ERROR))


def no_capacity(job, _):
    _next_request(job, Fate(error=NO_CAPACITY))


def quota_in_use(job, _):
    _next_request(job, Fate(error=QUOTA_IN_USE, by_operation=True))


def expired_request(job, _):
    _next_request(job, Fate(QUEUED, expires=True))


def lost_reply(job, _):
    job.tpu.lost_replies += 1


def host_without_chips(job, _):
    job.tpu.without_chips += 1


def _next_request(job, fate):
    job.tpu.fates.setdefault(ANY_ZONE, []).append(fate)


def _kill_controller(job):
    controller = job.until(job.controller)
    job.command.kill()
    job.command.wait()
    controller.kill()


LOSE_THE_SLICE = (preempted_slice, endless_repair, orphaned_slice)
COST_A_REQUEST = (request_fails_to_start, no_capacity, quota_in_use, expired_request, host_without_chips)
MEET_THE_NEXT_SLICE = (*COST_A_REQUEST, lost_reply)
DO_NOT_STOP_TRAINING = (killed_controller, api_errors, changed_host_key, brief_repair, *MEET_THE_NEXT_SLICE)
