"""`together` and `spread` on two real Ray workers."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest

from graft.core.errors import InputError, Interrupted, JobError, Problems
from graft.core.hosts import usable_cores
from graft.core.process import is_own_process
from graft.core.progress import Message, Position, Restart, begin, listen, note, progress, warn
from graft.launch.hosts import ray_hosts
from graft.launch.policy import Limits, Policy, Retries
from graft.trainer.hardware import HELD_VARIABLE

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # so that no worker has to import pytest


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / ".cache" / "huggingface").mkdir(parents=True)
    (home / ".cache" / "huggingface" / "token").write_bytes(b"the user's")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HOME", "HF_TOKEN", "XDG_CACHE_HOME"):
            patch.delenv(name, raising=False)
        patch.setenv("HOME", str(home))
        patch.setenv("MEGASCALE_NUM_SLICES", "3")
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 4}')
        patch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6,7")
        with ray_hosts(2, None, Policy(retries=Retries(crashes=2, preemptions=3))) as hosts:
            yield hosts


@pytest.fixture
def limit(hosts, monkeypatch):
    """Short limits only where a test waits for one, since a loaded machine could overstep them."""
    return lambda **limits: monkeypatch.setattr(hosts.start().group, "limits", Limits(**limits))


@pytest.fixture
def events():
    listen((seen := []).append)
    yield seen
    listen(None)


def warnings(events):
    return [event.text for event in events if isinstance(event, Message) and event.warning]


def restarts(events):
    return [(event.kind, event.host) for event in events if isinstance(event, Restart)]


def count_call(folder, name):
    """How many times this has now been called, by any process."""
    with open(folder / str(name), "ab") as file:
        file.write(b".")
    return (folder / str(name)).stat().st_size


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_nothing_starts_before_there_is_work():
    before = psutil.Process().children()
    with ray_hosts(2, None) as idle:
        assert (idle.count, idle.cores, list(idle.spread(abs, []))) == (2, max(1, usable_cores() // 2), [])
        assert psutil.Process().children() == before


def test_workers_are_in_the_users_place_with_a_share_of_the_gpus(hosts, events):
    def look(host):
        from huggingface_hub import get_token

        note(f"from {host.index}")
        warn("from all")
        warn(f"only {host.index}")
        with progress("looking", 2, "steps") as bar:
            bar.advance(2)
        place = os.getcwd(), Path.home(), get_token(), os.nice(0)
        return host, place, os.environ["CUDA_VISIBLE_DEVICES"].split(",")

    (first, place, gpus), (second, other_place, other_gpus) = hosts.together(look)
    assert (first.index, second.index, first.count) == (0, 1, 2)
    assert first.coordinator == second.coordinator and first.coordinator.startswith("127.0.0.1:")
    assert place == other_place == (os.getcwd(), Path.home(), "the user's", os.nice(0))
    assert len(gpus) == 2 and sorted(gpus + other_gpus) == ["3", "5", "6", "7"]
    assert Message("from 0") in events and Message("from 1") not in events
    assert sorted(warnings(events)) == ["from all", "only 0", "only 1"]
    assert [event.done for event in events if isinstance(event, Position)] == [0, 2, 2]


def test_a_dead_host_restarts_all_after_the_old_ones_have_gone(hosts, events, tmp_path):
    def work(host):
        if count_call(tmp_path, host.index) > 1:
            *pids, coordinator = (tmp_path / "first").read_text(encoding="utf-8").split()
            return any(alive(int(pid)) for pid in pids), coordinator == host.coordinator
        if host.index == 0:
            helper = subprocess.Popen(["sleep", "600"])
            (tmp_path / "first").write_text(f"{os.getpid()} {helper.pid} {host.coordinator}", encoding="utf-8")
            count_call(tmp_path, "written")
            helper.wait()
        while not (tmp_path / "written").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)

    assert hosts.together(work) == [(False, False)] * 2
    assert warnings(events) == [
        "Host 1 died of signal 9 (Killed). Starting all hosts again (crash 1 of the 2 allowed in a row)."
    ]


@pytest.mark.parametrize(
    ("generation", "sent", "kind"),
    [
        (0, signal.SIGSTOP, "frozen"),
        (0, signal.SIGTERM, "interrupted"),
        (1, signal.SIGKILL, "died"),
        (2, signal.SIGTERM, "interrupted"),
        (2, signal.SIGKILL, "lost"),
        (2, signal.SIGSTOP, "lost"),
    ],
)
def test_a_worker_its_fork_server_or_its_actor_is_replaced(hosts, events, limit, tmp_path, generation, sent, kind):
    def work(host):
        line = [psutil.Process(), *psutil.Process().parents()]
        if count_call(tmp_path, host.index) > 1:
            return alive(int((tmp_path / "victim").read_bytes()))
        while host.index and not (tmp_path / "0").exists():
            time.sleep(0.05)
        if host.index:
            (tmp_path / "victim").write_bytes(b"%d" % os.getpid())
            line[generation].send_signal(sent)
        time.sleep(600)

    limit(frozen_seconds=4 if sent == signal.SIGSTOP else 60)
    assert hosts.together(work) == [False, False]
    assert restarts(events) == [(kind, 1)]


def test_a_frozen_task_is_done_again(hosts, events, limit, tmp_path):
    def work(task):
        if count_call(tmp_path, task) == 1:
            for process in (psutil.Process().parent(), psutil.Process()):
                process.suspend()
        return task

    limit(frozen_seconds=4)
    assert list(hosts.spread(work, ["only"])) == [(0, "only")]
    assert restarts(events) == [("frozen", 0)]


def test_a_stalled_step_is_blamed_on_the_host_that_is_behind(hosts, events, limit, tmp_path):
    def work(host):
        attempt = count_call(tmp_path, host.index)
        begin("reading data", brief=True)
        if host.index == 0:
            begin("taking a step", brief=True)
        time.sleep(600 if attempt == 1 else 2)  # which is too slow for the limit, until that has grown
        return attempt

    limit(step_seconds=1)
    assert hosts.together(work) == [2, 2]
    assert restarts(events) == [("stalled", 1)] and "while reading data" in warnings(events)[0]


def test_sigterm_lets_every_host_save_and_has_a_budget_of_its_own(hosts, events, tmp_path):
    def work(host):
        attempt, asked = count_call(tmp_path, host.index), threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: asked.set())
        if attempt == 2:
            raise RuntimeError("a crash between them")
        if host.index:
            os.kill(os.getpid(), signal.SIGTERM)
            asked.wait()
        else:
            time.sleep(1.5 if attempt == 1 else 0)  # the last to finish saving
            count_call(tmp_path, "saved")
        raise Interrupted("Saved.", "Run it again.")

    with pytest.raises(JobError, match=r"preempted 4 times in a row. Host 1 got SIGTERM"):
        hosts.together(work)
    assert [kind for kind, _ in restarts(events)] == ["interrupted", "crashed", "interrupted", "interrupted"]
    assert (tmp_path / "saved").stat().st_size == 4


def test_the_real_error_is_raised_whole_with_its_host_and_not_retried(hosts, events, tmp_path):
    def work(host):
        if host.index == 0:
            raise RuntimeError("Connection closed by peer")
        with Problems() as problems:
            problems.add("One.", "Correct it.")
            problems.add("Two.", "Correct it.")

    with pytest.raises(InputError, match=r"(?s)^Host 1: .*One.*Two"):
        hosts.together(work)
    assert not warnings(events)


def test_only_failures_without_progress_spend_the_retries(hosts, events, tmp_path):
    def work(host):
        if host.index == 0:
            attempt = count_call(tmp_path, "attempts")
            with progress("training", 9, "steps", done=min(attempt, 3)):
                os.write(2, b"Check failed in attempt %d\n" % attempt)
                os._exit(1)

    with pytest.raises(JobError, match=r"3 times in a row. Host 0 died .*output:\s+Check failed in attempt 3\s+fix"):
        hosts.together(work)
    assert restarts(events) == [("died", 0)] * 4


def test_spread_reuses_workers_and_redoes_a_dead_ones_task(hosts, events, tmp_path):
    def work(task):
        if count_call(tmp_path, task) == 1 and task == 5:
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid(), np.full(100_000, task)

    results = dict(hosts.spread(work, range(40)))
    assert all(results[task][1][0] == task and results[task][1].flags.writeable for task in range(40))
    assert [task for task in range(40) if (tmp_path / str(task)).stat().st_size > 1] == [5]
    assert len({pid for pid, _ in results.values()}) <= 3 and len(warnings(events)) == 1
    assert dict(hosts.spread(lambda _: os.getpid(), [0, 1])) == dict(hosts.spread(lambda _: os.getpid(), [0, 1]))


def test_leaving_spread_early_ends_the_tasks_under_way(hosts, tmp_path):
    def work(task):
        if task:
            (tmp_path / f"pid-{os.getpid()}").touch()
            time.sleep(600)
        while not list(tmp_path.glob("pid-*")):
            time.sleep(0.05)

    for _ in hosts.spread(work, range(10)):
        break
    pids = [int(file.name[4:]) for file in tmp_path.glob("pid-*")]
    assert pids and not any(map(alive, pids))


def test_closing_an_old_iterator_leaves_the_next_one_alone(hosts):
    next(old := hosts.spread(abs, [-1]))
    first = next(new := hosts.spread(abs, [-2, -3, -4]))
    old.close()
    assert sorted([first, *new]) == [(0, 2), (1, 3), (2, 4)]


def test_every_host_must_see_the_shared_paths_that_exist(hosts, monkeypatch, tmp_path):
    monkeypatch.setattr(hosts.start().group, "shared_paths", [str(tmp_path), str(tmp_path / "not written yet")])
    list(hosts.spread(abs, range(2)))
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == str(tmp_path / "not written yet") or exists(path))
    with pytest.raises(InputError, match=r"^Host \d \(127.0.0.1\) cannot see \S+/not written yet\."):
        list(hosts.spread(abs, range(2)))


def test_a_host_with_other_code_is_refused(hosts, monkeypatch):
    group = hosts.start().group
    monkeypatch.setattr(group, "runtime_env", replace(group.runtime_env, code="another"))
    for host in (0, 1):
        group._kill_actor(host)
    with pytest.raises(InputError, match=r"^Host \d \(127.0.0.1\) has other graft code"):
        list(hosts.spread(abs, [0]))
    for host in list(group.actors):
        group._kill_actor(host)


def test_a_worker_knows_what_it_holds_and_inherits_no_platform_or_slice_count(hosts):
    names = HELD_VARIABLE, "JAX_PLATFORMS", "MEGASCALE_NUM_SLICES"
    assert hosts.together(lambda _: [os.environ.get(name) for name in names]) == [["gpu:2", None, None]] * 2


def test_the_first_ctrl_c_lets_the_hosts_save_and_the_second_does_not(hosts, events, monkeypatch, tmp_path):
    driver = os.getpid()

    def work(presses, host):
        asked = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: asked.set())
        count_call(tmp_path, f"ready-{presses}-{host.index}")
        if host.index == 0:
            while not (tmp_path / f"ready-{presses}-1").exists():
                time.sleep(0.05)
            os.kill(driver, signal.SIGINT)
        asked.wait()
        if presses == 2:
            if host.index == 0:
                os.kill(driver, signal.SIGINT)
            time.sleep(600)
        count_call(tmp_path, "saved")
        raise Interrupted("Saved.", "Run it again.")

    for presses in (1, 2):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            for flag in ("stopping", "got_ctrl_c"):
                patch.setattr(hosts.start(), flag, False)  # so that they are put back
            hosts.together(partial(work, presses))
        assert (tmp_path / "saved").stat().st_size == 2
    assert events.count(Message("Saved. Run it again.")) == 1 and not warnings(events)


def test_rays_folder_lies_in_a_private_one(hosts):
    hosts.start()
    [raylet] = [each for each in psutil.Process().children(recursive=True) if each.name() == "raylet"]
    folder = Path(raylet.environ()["HOME"])
    assert (folder / "session_latest").exists() and folder.parent.stat().st_mode & 0o777 == 0o700


def test_a_worker_is_one_of_grafts_own_processes(hosts):
    assert list(hosts.spread(lambda _: is_own_process(), [0])) == [(0, True)]


def test_rays_report_of_a_dead_actor_stays_off_stdout(tmp_path):
    code = """
import os, sys, time, psutil
from graft.launch.hosts import ray_hosts

def work(marker):
    if not os.path.exists(marker):
        open(marker, "w").close()
        psutil.Process().parents()[1].kill()
        time.sleep(600)
    return "result"

with ray_hosts(1) as hosts:
    [(_, result)] = hosts.spread(work, [sys.argv[1]])
print(result)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "marker"], capture_output=True, text=True)
    assert done.stdout == "result\n" and "was lost" in done.stderr, done.stderr


def fail(error, _):
    raise error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "ran out of memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes"), "ran out of memory"),
        (OSError(28, "No space left on device"), "disk is full"),
    ],
)
def test_what_a_retry_cannot_fix_is_not_retried(hosts, events, error, message):
    with pytest.raises(JobError, match=message):
        list(hosts.spread(partial(fail, error), [0]))
    assert not warnings(events)
