"""The supervisor's judgements, without Ray."""

import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft.core import tpu_devices
from graft.core.errors import BadHardware, InputError, JobError, TransientError
from graft.core.progress import Activity, Message, Position, listen, progress
from graft.launch.control import stall
from graft.launch.failures import Failure, FailureKind, classify_exception, classify_exit, root_cause
from graft.launch.policy import Limits, Retries
from graft.launch.ray_cluster import refuse_missing_chips
from graft.launch.tpu_slices import SLICE_NAME, WORKER_ID, find_slices
from graft.launch.workers.actor import HostActor, WorkerHandle, clear_tpu_lock
from graft.launch.workers.process import PRELOADED_MODULES, Call, ForkServer, SerializedFn, WorkerStatus
from graft.launch.workers.supervisor import RestartBudget
from graft.launch.workers.watchdog import Watchdog, find_timeouts
from graft.trainer.hardware import HELD_VARIABLE
from tests.launch.processes import until

STEP, SAVE = Activity("taking a step", brief=True), Activity("saving")


def watching(*events, host=0, timeout_scale=1, independent=False):
    (watch := Watchdog(host, Limits(), timeout_scale, independent)).on_status(
        WorkerStatus(list(events), heartbeat=True)
    )
    return watch


def seconds_until_overdue(*watches, heartbeat=True, cpu=0.0, events=(), most=20_000):
    for second in range(1, most + 1):
        for watch in watches:
            watch.tick(1)
            watch.on_status(WorkerStatus(list(events), heartbeat, second * cpu))
        if failures := find_timeouts(list(watches)):
            return second, failures[0].kind, failures[0].host
    return None


@pytest.fixture
def events_shown():
    listen((events := []).append)
    yield events
    listen(None)


def test_a_worker_is_frozen_only_with_no_heartbeat_and_no_use_of_the_cpu():
    assert seconds_until_overdue(watching(STEP), heartbeat=False) == (31, "frozen", 0)
    assert seconds_until_overdue(watching(STEP), heartbeat=False, cpu=0.002) == (31, "frozen", 0)
    assert seconds_until_overdue(watching(independent=True), heartbeat=False, cpu=1, most=7000) is None


def test_a_living_worker_stalls_by_the_limit_of_what_it_does():
    assert seconds_until_overdue(watching(STEP), cpu=1) == (121, "stalled", 0)
    assert seconds_until_overdue(watching(STEP), events=[Message("Trying again.")]) == (121, "stalled", 0)
    assert seconds_until_overdue(watching(SAVE)) == (1801, "stalled", 0)
    assert seconds_until_overdue(watching(SAVE, timeout_scale=4)) == (7201, "stalled", 0)
    assert seconds_until_overdue(watching(SAVE), events=[Position("load", 1, 9, "weights")]) is None
    assert seconds_until_overdue(watching(independent=True), cpu=0.002) == (1801, "stalled", 0)


def test_a_task_that_only_burns_cpu_stalls_too_but_later():
    assert seconds_until_overdue(watch := watching(independent=True), cpu=1) == (7201, "stalled", 0)
    assert "limits.busy_seconds" in watch.stalled().fix
    assert seconds_until_overdue(watching(independent=True, timeout_scale=16), cpu=1, most=30_000)[0] == 28_801
    assert seconds_until_overdue(watching(independent=True), cpu=1, events=[Position("merge", 1, 9, "bytes")]) is None


@pytest.mark.parametrize("sign_of_life", ["polling", "progress", None])
def test_a_driver_that_neither_polls_its_workers_nor_advances_is_ended(monkeypatch, events_shown, sign_of_life):
    """Its clock is simulated: each wait for the next tick returns at once."""
    hosts, outcomes, ticks, done = SimpleNamespace(polled_at=0), [], [], threading.Event()
    begun = threading.Event()

    class Simulated(threading.Event):
        def wait(self, seconds):
            begun.wait()
            ticks.append(seconds)
            if sign_of_life == "polling":
                hosts.polled_at += 1
            elif sign_of_life:
                bar.advance()
            if sum(ticks) > 4000:
                done.set()
            return done.is_set()

    monkeypatch.setattr(stall, "threading", SimpleNamespace(Event=Simulated, Thread=threading.Thread))
    monkeypatch.setattr(stall, "time", SimpleNamespace(process_time=lambda: 0))
    with (
        stall.watch_driver(hosts, Limits(), lambda outcome: (outcomes.append(outcome), done.set())),
        progress("export", 9999, "bytes") as bar,
    ):
        begun.set()
        assert done.wait(600)
    assert [(outcome.state, outcome.retry_key) for outcome in outcomes] == (
        [] if sign_of_life else [("stalled", "crashes")]
    )
    assert sign_of_life or 1800 < sum(ticks) < 1810


def test_slow_steps_stretch_the_limit_until_they_are_long_past():
    def after(*durations):
        watch = watching(STEP)
        for seconds in durations:
            watch.tick(seconds)
            watch.on_status(WorkerStatus([STEP], heartbeat=True))
        return seconds_until_overdue(watch)[0]

    assert (after(100, 1), after(100, *[1] * 50)) == (1001, 121)


def test_a_host_that_waits_for_a_slow_peer_has_not_stalled():
    assert seconds_until_overdue(watching(SAVE, STEP), watching(SAVE, host=1)) == (1801, "stalled", 1)


@given(
    st.lists(st.sampled_from(["died", "frozen", "interrupted", "lost", "progress"])),
    st.integers(0, 3),
    st.integers(0, 3),
)
def test_a_job_ends_exactly_when_one_budget_is_overdrawn(history, crashes, preemptions):
    budget, left = RestartBudget(Retries(crashes=crashes, preemptions=preemptions), "Again", 2), [crashes, preemptions]
    for kind in history:
        if kind == "progress":
            budget.reset()
            left = [crashes, preemptions]
            continue
        left[kind in ("interrupted", "lost")] -= 1
        if min(left) < 0:
            with pytest.raises(JobError):
                budget.spend(Failure(0, FailureKind(kind), "failed."))
            return
        budget.spend(Failure(0, FailureKind(kind), "failed."))


def test_the_first_error_is_shown_in_full_and_its_repeats_are_not(events_shown):
    budget = RestartBudget(Retries(crashes=2), "Again", 2)
    for host in (1, 0):
        budget.spend(Failure(host, FailureKind.CRASHED, "raised KeyError: 'first'."))
    with pytest.raises(JobError, match=r"3 times in a row. Host 1 raised KeyError: 'first'"):
        budget.spend(Failure(0, FailureKind.DIED, "died."))
    assert ["KeyError" in event.text for event in events_shown] == [True, False]


def test_each_stall_in_a_row_gives_the_next_attempt_longer(events_shown):
    budget, timeout_scale = RestartBudget(Retries(), "Again", 2), []
    for kind in ("stalled", "died", "stalled", "progress", "interrupted", "stalled", "stalled", "stalled"):
        budget.reset() if kind == "progress" else budget.spend(Failure(0, FailureKind(kind), "failed."))
        timeout_scale.append(budget.timeout_scale)
    assert timeout_scale == [4, 4, 16, 16, 16, 4, 16, 16]


def raised(host, error):
    try:
        raise error
    except Exception as caught:
        return classify_exception(host, caught)


@pytest.mark.parametrize(
    ("retries", "expected"), [(Retries(), [15, 60, 300]), (Retries(crashes=4), [15, 60, 300, 300])]
)
def test_an_unreachable_bucket_is_retried_after_growing_pauses(events_shown, monkeypatch, retries, expected):
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    budget = RestartBudget(retries, "Again", 2)
    with pytest.raises(JobError, match=r"times in a row. Host 1 failed: gs://b could not be reached"):
        while True:
            budget.spend(raised(1, TransientError("gs://b could not be reached.", "Check the connection.")))
    assert pauses == expected


def test_the_root_cause_is_found_among_secondary_failures():
    secondary = [
        raised(0, ValueError("UNKNOWN: Gloo all-reduce failed: Connection closed by peer [10.0.0.2]:4711")),
        classify_exit(
            1,
            -signal.SIGABRT,
            ["Terminating process because the JAX distributed service detected fatal errors."],
            False,
        ),
    ]
    for cause in (
        raised(2, KeyError("x")),
        classify_exit(2, -signal.SIGSEGV, [], False),
        Failure(2, FailureKind.LOST, "was lost."),
    ):
        assert root_cause([*secondary, cause]) is cause


BUSY = "UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy: Device or resource busy"


def test_bad_hardware_is_retried_in_place_and_then_reported_with_its_host(events_shown, monkeypatch):
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    monkeypatch.setattr("graft.launch.workers.actor.get_node_ip_address", lambda: "10.0.0.7")
    monkeypatch.setattr("graft.launch.workers.actor.describe_holders", lambda _: "The chips are held by process 9.")
    failures = [
        raised(1, BadHardware("It has no TPU.", "Use another.")),
        raised(1, RuntimeError("CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered")),
        classify_exit(1, -signal.SIGABRT, ["F0101 tpu.cc:1] No jellyfish device found."], False),
        raised(1, RuntimeError(BUSY)),
    ]
    budget, peer = RestartBudget(Retries(), "Again", 2), raised(0, RuntimeError("Connection reset by peer"))
    with pytest.raises(BadHardware, match=r"Host 1 cannot use .* busy\. The chips are held by process 9") as caught:
        for failure in failures:
            status = HostActor._with_hardware_facts(None, WorkerStatus(outcome=failure), None)
            budget.spend(root_cause([peer, status.outcome]))
    assert pauses == [5] * 3 and caught.value.addresses == ["10.0.0.7"]
    assert FailureKind.of(caught.value).retry_key == "bad_hardware"


def test_a_new_worker_waits_for_busy_chips_and_their_holder_is_named(tmp_path, monkeypatch):
    (tmp_path / "vfio").mkdir()
    monkeypatch.setattr(tpu_devices, "DEVICE_FOLDER", tmp_path)
    with open(tmp_path / "vfio" / "0", "wb") as chip:
        stranger = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=chip)
    with stranger:
        assert tpu_devices.describe_holders(None).startswith(f"The chips are held by process {stranger.pid} (cat) of ")
        assert tpu_devices.describe_holders(stranger.pid) == ""

    clock = []

    def open_chip(path, flags):
        if sum(clock) < released_after:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return os.open(path, flags)

    monkeypatch.setattr(tpu_devices, "time", SimpleNamespace(sleep=clock.append, monotonic=lambda: sum(clock)))
    monkeypatch.setattr(tpu_devices, "os", SimpleNamespace(open=open_chip, close=os.close, O_RDWR=os.O_RDWR))
    for released_after, waited in ((0, 0), (3, 3), (9999, tpu_devices.RELEASE_SECONDS)):  # noqa: B007
        clock.clear()
        tpu_devices.wait_for_release()
        assert sum(clock) == waited


def test_a_rented_host_that_starts_without_its_chips_is_bad_hardware(monkeypatch):
    listed = [
        {"Alive": alive, "NodeManagerAddress": f"10.0.0.{index}", "Resources": {"CPU": 8, **chips}}
        for index, (alive, chips) in enumerate([(True, {"TPU": 4}), (False, {}), (True, {}), (True, {"TPU": 3})])
    ]
    refuse_missing_chips(listed)  # a cluster that graft did not rent may have any nodes
    monkeypatch.setenv(HELD_VARIABLE, "tpu:4")
    refuse_missing_chips(listed[:2])
    with pytest.raises(BadHardware, match=r"10.0.0.2 has started with 0 of its 4 TPUs") as caught:
        refuse_missing_chips(listed)
    assert caught.value.addresses == ["10.0.0.2", "10.0.0.3"]


def test_only_a_lack_of_memory_is_taken_for_one():
    assert raised(0, ConnectionError("RESOURCE_EXHAUSTED: 429 rate limit")).kind == "crashed"
    assert classify_exit(0, -signal.SIGSEGV, [], True).kind == "died"
    assert "out of memory" in str(classify_exit(0, -signal.SIGABRT, ["what():  std::bad_alloc"], False).error)


@pytest.mark.parametrize(("kills", "kind"), [(3, "died"), (4, "failed")])
def test_a_kill_is_for_memory_if_the_kernel_has_just_counted_one(tmp_path, monkeypatch, kills, kind):
    (counters := tmp_path / "vmstat").write_bytes(b"pgfault 9\noom_kill 3\n")
    monkeypatch.setattr("graft.launch.workers.actor.KERNEL_COUNTERS", counters)

    def work(_):
        counters.write_bytes(b"pgfault 12\noom_kill %d\n" % kills)
        os.kill(os.getpid(), signal.SIGKILL)

    fork_server = ForkServer(0, sys.path)
    with fork_server.process, fork_server.channel:
        worker = WorkerHandle(0, fork_server, [])
        worker.send(SerializedFn.of(work))
        worker.send(Call(pickle.dumps(None), {}))
        assert until(lambda: worker.status(1).outcome).kind == kind
        worker.kill()


@pytest.mark.parametrize(("hosts", "prefix"), [(1, ""), (2, "Host 1: ")])
def test_an_error_gets_its_host_once_whatever_its_first_word(hosts, prefix):
    budget = RestartBudget(Retries(), "Again", hosts)
    with pytest.raises(InputError, match=f"^{prefix}Host names must be short"):
        budget.spend(raised(1, InputError("Host names must be short.", "Shorten them.")))
    with pytest.raises(JobError, match=r"^Host 1 ran out of memory"):
        budget.spend(raised(1, MemoryError()))


@pytest.mark.parametrize("module", PRELOADED_MODULES)
def test_the_modules_that_the_fork_server_preloads_exist(module):
    assert find_spec(module)


def nodes(**slices):
    return [
        {"Alive": True, "Resources": {"TPU": 4.0}, "Labels": {SLICE_NAME: name, WORKER_ID: str(worker)}}
        for name, size in slices.items()
        for worker in reversed(range(size))
    ]


def test_hosts_follow_their_slices_in_libtpus_order():
    head = {"Alive": True, "Resources": {"CPU": 8.0}, "Labels": {}}
    both = find_slices([head, *nodes(b=12, a=12)], 24, 4)
    assert [tuple(labels.values()) for labels in both.selectors()] == [(s, str(n)) for s in "ab" for n in range(12)]
    assert [both.multislice_env(host, "10.0.0.2")["MEGASCALE_SLICE_ID"] for host in (0, 11, 12)] == ["0", "0", "1"]
    one = find_slices(nodes(b=2, a=2), 2, 4)
    one.check_whole()
    assert one.multislice_env(1, "10.0.0.2") == {} and one.single_host_env()["TPU_HOST_BOUNDS"] == "1,1,1"
    with pytest.raises(InputError, match="only some of the 2 hosts of the TPU slice b"):
        find_slices(nodes(a=2, b=2), 3, 4).check_whole()
    assert find_slices(nodes(a=1), 1, 4).single_host_env() == {} and find_slices([head], 1, 0).selectors() is None


def test_a_slice_with_missing_hosts_is_left_out():
    assert [labels[SLICE_NAME] for labels in find_slices(nodes(a=1, b=2), 2, 4).selectors()] == ["b", "b"]


def test_a_lone_host_forgets_its_place_in_the_slice():
    alone = find_slices(nodes(a=2), 2, 4).single_host_env()
    assert (alone["TPU_WORKER_ID"], alone["TPU_WORKER_HOSTNAMES"]) == ("0", "localhost")


def test_libtpus_lock_file_goes_unless_it_is_held(tmp_path):
    (lock := tmp_path / "lock").touch()
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold, lock], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        clear_tpu_lock(lock)
        assert lock.exists()
        holder.kill()
    clear_tpu_lock(lock)
    assert not lock.exists()
