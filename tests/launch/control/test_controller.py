"""The controller's decisions, against a scripted cloud whose drivers report through OUT as real ones do."""

import itertools
import shutil
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from graft.core import progress
from graft.core.errors import BadHardware, InputError, JobError, TransientError
from graft.core.lease import TakenOver
from graft.core.retry import Backoff
from graft.core.storage import locate
from graft.launch import polling
from graft.launch.clusters import HIDDEN_NOTIFY, ClusterFile, persistent
from graft.launch.clusters.backend import Backend, Report, State
from graft.launch.control import attempt, controller, job_state, notify
from graft.launch.control.controller import Controller
from graft.launch.control.job_state import (
    ControllerRequest,
    ControllerState,
    DriverState,
    JobRecord,
    Outcome,
    StateWriter,
    request_stop,
)
from graft.launch.control.log import LogReader
from graft.launch.control.restart import restart_reason
from graft.launch.control.status import status
from graft.launch.failures import FailureKind

FINISHED = Outcome(state="finished", result={"model": "m"})
INTERRUPTED = Outcome.failure(FailureKind.INTERRUPTED, "SIGTERM came.")


class Killed(BaseException):
    pass


class Cloud:
    """Each driver meets the next of `fates`, on the second look at it. A cluster comes on the second `up`."""

    def __init__(self):
        self.clusters, self.drivers, self.history, self.fates = {}, {}, [], []
        self.last_output = "its last output"
        self.calls, self.kill_at, self.faults, self.useful = 0, None, {}, 0

    def tick(self, verb):
        """From the moment of a kill, the controller can do nothing more."""
        self.calls += 1
        if self.kill_at is not None and self.calls >= self.kill_at:
            raise Killed
        if fault := next(self.faults.get(verb, iter(())), None):
            fault()

    def meet_fate(self, name, job):
        fate = self.fates.pop(0) if job.part == "cluster" else FINISHED
        if fate == "work":  # until it is asked to restart
            position = {"unit": "steps", "eta_seconds": 3600}
            FLUSH(StateWriter(job.path, DriverState(attempt=job.attempt, position=position)))
            return State.RUNNING
        if fate == "progress":
            self.useful, fate = self.useful + 1, "die"
        outcome = fate if isinstance(fate, Outcome) else None
        FLUSH(StateWriter(job.path, DriverState(attempt=job.attempt, useful_seconds=self.useful, outcome=outcome)))
        if fate == "preempt":
            self.clusters[name] = State.ENDED
        return State.RUNNING if fate == "freeze" else State.ENDED


FLUSH = StateWriter.flush


@pytest.fixture
def cloud(monkeypatch):
    cloud = Cloud()

    class Drivers(Backend):
        def describe(self, name, driver):
            return {}

        def submit(self, name, driver):
            assert not cloud.drivers, "two drivers at once"
            job = JobRecord.decode(driver.arguments[-1])
            cloud.drivers[driver.id] = [job, State.WAITING, 0]
            cloud.history.append(job.part)
            cloud.tick("submit")

        def driver_state(self, name, driver):
            cloud.tick("driver_state")
            if not (entry := cloud.drivers.get(driver.id)):
                return Report(State.ABSENT)
            entry[2] += 1
            if entry[2] == 2:
                entry[1] = cloud.meet_fate(name, entry[0])
            if restart_reason(entry[0].path, entry[0].attempt) and entry[1] == State.RUNNING:
                cloud.fates.insert(0, Outcome.failure(FailureKind.RESIZED, "It has saved."))
                entry[1] = cloud.meet_fate(name, entry[0])
            return Report(entry[1], cloud.last_output if entry[1] == State.ENDED else "queued")

        def cancel(self, name, driver):
            cloud.tick("cancel")
            cloud.drivers.pop(driver.id, None)

    class Slices(Drivers):
        def names(self):
            return list(cloud.clusters)

        def state(self, name):
            cloud.tick("state")
            return Report(cloud.clusters.get(name, State.ABSENT), "as the cloud says")

        def up(self, name):
            cloud.tick("up")
            if name not in cloud.clusters:
                cloud.clusters[name] = State.WAITING
                cloud.history.append("up")
            elif cloud.clusters[name] == State.WAITING:
                cloud.clusters[name] = State.RUNNING
            return self.state(name)

        def down(self, name):
            cloud.tick("down")
            if cloud.clusters.pop(name, None):
                cloud.drivers.clear()
                cloud.history.append("down")

    def flush(self):
        cloud.tick("flush")
        FLUSH(self)

    cloud.backend = Slices
    monkeypatch.setattr(controller, "backend_from", lambda settings, source: Slices(**settings))
    monkeypatch.setattr(controller, "ThisMachine", Drivers)
    monkeypatch.setattr(StateWriter, "flush", flush)
    monkeypatch.setattr(StateWriter, "start", lambda self, before_each: setattr(cloud, "on_heartbeat", before_each))
    monkeypatch.setattr(polling.PollInterval, "wait", lambda self: None)
    monkeypatch.setattr(polling, "BACKOFF", Backoff(attempts=None, first=0))
    monkeypatch.setattr(job_state.os, "fsync", lambda file: None)
    yield cloud
    progress.listen(None)


def request_for(out, parts=("cluster",), policy=None, **retries):
    settings = {"retries": retries} | (policy or {})
    job = JobRecord(command="train", settings={}, out=str(out), policy=settings)
    return ControllerRequest(
        job=job, parts=parts, digest="", cluster_settings=settings, persistent_cluster="graft-mine"
    )


def control(out, parts=("cluster",), policy=None, **retries):
    (running := Controller.new(request_for(out, parts, policy, **retries), 1)).run()
    running.wait_for_notifications()
    return status(locate(out))


def log_text(out):
    return "\n".join(line.text for line in LogReader(locate(out)).new_lines())


def test_killed_at_any_moment_it_is_replaced_and_nothing_is_made_twice_or_left(cloud, tmp_path):
    for moment in itertools.count(2):
        cloud.__init__()
        cloud.fates, cloud.kill_at, out = ["preempt", FINISHED], moment, tmp_path / str(moment)
        try:
            control(out, ["before", "cluster", "after"])
            break
        except Killed:
            cloud.kill_at, path = None, locate(out)
            Controller.adopt(ControllerState.read(path)).run()
        assert cloud.history == ["before", "up", "cluster", "down", "up", "cluster", "down", "after"], moment
        assert ControllerState.read(path).outcome == FINISHED
        assert status(path)["preemptions"] == 1 and not cloud.drivers
    assert moment > 40


@pytest.mark.parametrize(
    ("fates", "ends"),
    [
        (["preempt", INTERRUPTED, "die", FINISHED], None),
        (["preempt", INTERRUPTED, "preempt"], "all 2 retries after preemptions. The cluster was lost."),
        (["die", "preempt", "die"], "all 1 retries after crashes. The driver died. Its last output:\n    its"),
        (["die", "progress", "progress", FINISHED], None),
        ([Outcome.of(TransientError("The Hub is down.", "Wait.")), FINISHED], None),
        (["freeze", "freeze"], "silent"),
        ([Outcome.of(JobError("Out of memory.", "Use less."))], "Out of memory."),
        ([Outcome.of(InputError("A bad key.", "Correct it."))], "A bad key."),
    ],
)
def test_preemptions_and_crashes_have_budgets_of_their_own_and_errors_none(cloud, tmp_path, monkeypatch, fates, ends):
    monkeypatch.setattr(attempt, "SILENT_SECONDS", 0)
    cloud.fates = list(fates)
    job = control(tmp_path, preemptions=2, crashes=1)
    assert (cloud.fates, cloud.clusters, cloud.drivers) == ([], {}, {})
    assert job["state"] == ("failed" if ends else "finished")
    assert not ends or (ends in job["detail"] and log_text(tmp_path).count("fix:") == 1)


@pytest.mark.parametrize("prefix", ["", "node-3: "])
def test_a_refusal_that_the_driver_could_only_print_is_not_retried(cloud, tmp_path, prefix):
    refusal = InputError("Any words,\nin any language.", "Do this.")
    cloud.fates, cloud.last_output = ["die"], f"{prefix}{Outcome.of(refusal).to_line()}\nsrun: error: task 0 exited"
    assert control(tmp_path)["detail"] == str(refusal)
    assert ControllerState.read(locate(tmp_path)).outcome.error.exit_code == 2


def raising(error):
    def fault():
        raise error

    return fault


def test_a_network_fault_is_waited_out_and_a_refusal_ends_the_job(cloud, tmp_path):
    verbs = ["up", "submit", "driver_state", "state", "cancel", "down"]
    cloud.faults = {verb: itertools.repeat(raising(ConnectionError("No route")), 3) for verb in verbs}
    cloud.fates = [FINISHED]
    assert control(tmp_path / "a")["state"] == "finished" and cloud.history == ["up", "cluster", "down"]

    cloud.faults = {"up": iter([lambda: None, raising(JobError("No quota.", "Ask for some."))])}
    assert "No quota." in control(tmp_path / "b")["detail"] and not cloud.clusters


@pytest.mark.parametrize(("when", "history"), [("up", ["up", "down"]), ("submit", ["up", "cluster", "down"])])
def test_a_job_that_is_stopped_in_a_queue_leaves_it(cloud, tmp_path, when, history):
    cloud.faults = {when: iter([lambda: request_stop(locate(tmp_path))])}
    cloud.fates = [Outcome.stopped()]
    assert control(tmp_path)["state"] == "stopped" and cloud.history == history and cloud.fates


def test_a_job_whose_folder_is_deleted_releases_its_cluster(cloud, tmp_path):
    cloud.faults = {"up": iter([lambda: (shutil.rmtree(tmp_path), cloud.on_heartbeat())])}
    assert control(tmp_path)["state"] == "stopped" and cloud.history == ["up", "down"]


def test_a_job_whose_bucket_is_deleted_releases_its_cluster(cloud, gcs, gcs_server, monkeypatch):
    monkeypatch.setattr(cloud, "meet_fate", lambda name, job: gcs_server.buckets.clear() or State.ENDED)
    with pytest.raises(controller.BucketGone):
        control(gcs / "out")
    assert cloud.history == ["up", "cluster", "down"]


def test_a_driver_that_freezes_while_its_head_is_out_of_reach_is_noticed(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt, "FIRST_HEARTBEAT_SECONDS", 0)
    looks, state = itertools.count(), cloud.backend.state

    def flaky(self, name):
        look = next(looks)
        assert look < 100, "it waits forever"
        return Report(State.WAITING, "no route") if look == 5 else state(self, name)

    monkeypatch.setattr(cloud.backend, "state", flaky)
    cloud.fates = ["freeze"]
    assert "silent" in control(tmp_path, crashes=0)["detail"] and not cloud.clusters


def test_a_controller_that_wakes_after_it_was_replaced_touches_nothing(cloud, tmp_path, monkeypatch):
    def confirm():
        if cloud.drivers:
            raise TakenOver("Taken over.", "Leave it.")

    def end(folder):
        cloud.kill_at = 0
        raise Killed

    monkeypatch.setattr(controller, "exit_on_lost_lease", end)
    cloud.faults = {"submit": iter([raising(JobError("Someone has deleted the slice.", "Resume."))])}
    cloud.faults["cancel"] = iter([raising(JobError("Someone has deleted the slice.", "Resume."))])
    with pytest.raises(Killed):
        Controller.new(request_for(tmp_path), 1, confirm).run()
    assert cloud.clusters and ControllerState.read(locate(tmp_path)).outcome is None


@pytest.mark.parametrize("moved", [True, False])
def test_a_moved_job_goes_on_with_the_cluster_that_it_left_up_and_a_copy_gets_its_own(
    cloud, tmp_path, monkeypatch, moved
):
    old, new = tmp_path / "old", tmp_path / "new"
    cloud.faults = {"driver_state": iter([lambda: setattr(cloud, "kill_at", 0) or cloud.tick("")])}
    with pytest.raises(Killed):
        control(old)
    (shutil.move if moved else shutil.copytree)(old, new)
    cloud.kill_at, cloud.fates, left_up = None, [FINISHED], dict(cloud.clusters)
    monkeypatch.setattr(ControllerState, "is_alive", lambda self: False)
    monkeypatch.chdir(tmp_path)
    assert left_up and status(locate(new))["state"] == "interrupted"
    with ExitStack() as leases:
        controller._new_or_adopting_controller(request_for(new), leases).run()
    assert status(locate(new))["state"] == "finished" and cloud.clusters == ({} if moved else left_up)


def test_a_persistent_cluster_is_used_and_left_up(cloud, tmp_path):
    file = ClusterFile({}, cloud.backend(), "graft-mine")
    persistent.bring_up(file)
    cloud.fates = [FINISHED]
    assert control(tmp_path)["cluster"] == "graft-mine" and cloud.history == ["up", "cluster"]
    assert [(each["name"], each["state"]) for each in persistent.list_clusters(file)] == [("graft-mine", "running")]
    with pytest.raises(InputError, match="no cluster named other"):
        persistent.release(file, "other")
    persistent.release(file, None)
    assert [each["state"] for each in persistent.list_clusters(file)] == ["absent"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), JobError("No login.", "Open the port.")])
def test_a_persistent_cluster_that_does_not_come_up_is_released_unless_it_was_there_before(cloud, error):
    file = ClusterFile({}, cloud.backend(), "graft-mine")
    for earlier in ({}, {"graft-mine": State.WAITING}):
        cloud.clusters, cloud.faults = dict(earlier), {"state": iter([raising(error)])}
        with pytest.raises(type(error)):
            persistent.bring_up(file)
        assert cloud.clusters.keys() == earlier.keys()


def test_the_wait_for_a_persistent_cluster_ends_with_the_deadline_or_with_too_many_faulty_hosts(cloud, monkeypatch):
    deadline = datetime.now(UTC) + timedelta(days=1)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="deadline"):
        cloud.faults = {"up": iter([lambda: patch.setattr(time, "time", lambda: deadline.timestamp() - 1740)])}
        persistent.bring_up(ClusterFile({}, cloud.backend(deadline=deadline), "graft-mine"))
    assert cloud.history == ["up", "down"]
    monkeypatch.setattr(cloud.backend, "state", lambda self, name: Report(State.ENDED, faulty=True))
    with pytest.raises(JobError, match="4 times in a row"):
        persistent.bring_up(ClusterFile({}, cloud.backend(), "graft-mine"))
    assert cloud.history == ["up", "down"] * 5


def test_bad_hardware_is_replaced_a_few_times_at_most(cloud, tmp_path, monkeypatch):
    named = []
    monkeypatch.setattr(cloud.backend, "drop_faulty", lambda self, name, hosts: named.append(hosts) or self.down(name))
    cloud.fates = [Outcome.of(BadHardware("Process 7 holds /dev/vfio/0.", "End it.", ["10.0.0.2"]))] * 4
    assert "all 3 retries after bad hardware. Process 7 holds" in control(tmp_path)["detail"]
    assert cloud.history == ["up", "cluster", "down"] * 4 and named == [["10.0.0.2"]] * 4


@pytest.mark.parametrize(("limit", "slices"), [(900, 1), (1e-9, 2)])
def test_hosts_that_do_not_answer_are_replaced_only_once_the_driver_is_silent(
    cloud, tmp_path, monkeypatch, limit, slices
):
    looks, state = itertools.count(), cloud.backend.state

    def denied(self, name):
        [[job, driver, _]] = cloud.drivers.values() or [[None] * 3]
        if driver != State.RUNNING or job.attempt > 1:
            return state(self, name)
        if next(looks) == 20:
            cloud.drivers[job.driver({}, {}).id][1] = cloud.meet_fate(name, job)
        return Report(State.ENDED, "Host key verification failed", faulty=True)

    monkeypatch.setattr(cloud.backend, "state", denied)
    cloud.fates = ["work", FINISHED]
    assert control(tmp_path, policy={"limits": {"unreachable_seconds": limit}})["state"] == "finished"
    assert cloud.history.count("up") == slices == 1 + ControllerState.read(locate(tmp_path)).bad_hardware


def test_a_restart_on_better_hardware_costs_no_retry_and_keeps_the_cluster(cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(cloud.backend, "improve", lambda self, name, progress: f"{progress.seconds_left} s are left.")
    cloud.fates = ["work", FINISHED]
    assert control(tmp_path, preemptions=0, crashes=0)["state"] == "finished"
    assert cloud.history == ["up", "cluster", "cluster", "down"] and "3600 s are left" in log_text(tmp_path)


DEADLINE = Outcome.failure(FailureKind.DEADLINE, "The model is exported.")


@pytest.mark.parametrize(
    ("when", "minutes_left", "fates", "history"),
    [
        ("up", 29, [DEADLINE], ["up", "down", "cluster"]),  # in the queue
        ("submit", 29, ["work"], None),
        ("submit", 4, ["work", DEADLINE], ["up", "cluster", "down", "cluster"]),  # a save that hangs
    ],
)
def test_the_cluster_goes_before_the_deadline_and_some_driver_exports(
    cloud, tmp_path, monkeypatch, when, minutes_left, fates, history
):
    deadline, cloud.fates = datetime.now(UTC) + timedelta(days=1), list(fates)

    def look():
        [entry] = cloud.drivers.values() or [None]
        if entry and entry[1] == State.RUNNING:
            monkeypatch.setattr(time, "time", lambda: deadline.timestamp() - 60 * minutes_left)
            if not history and entry[2] == 9:  # the driver was left to save and export
                cloud.fates = [DEADLINE]
                entry[1] = cloud.meet_fate("", entry[0])

    if when == "up":
        cloud.faults["up"] = iter([lambda: monkeypatch.setattr(time, "time", lambda: deadline.timestamp() - 1740)])
    else:
        cloud.faults["driver_state"] = itertools.repeat(look)
    job = control(tmp_path, policy={"deadline": deadline.isoformat()})
    assert cloud.history == (history or ["up", "cluster", "down"]) and "The model is exported" in job["detail"]
    assert LogReader(locate(tmp_path)).new_lines()[-1].kind == "error"  # which a command that follows prints only once


def test_a_near_deadline_leaves_half_the_time_for_work_and_a_past_one_is_refused(cloud, tmp_path):
    soon = datetime.now(UTC) + timedelta(minutes=10)
    cloud.backend(deadline=soon).check_deadline()
    job = Controller.new(request_for(tmp_path, policy={"deadline": soon.isoformat()}), 1)._job()
    assert job.policy["limits"]["deadline_seconds"] == (soon.timestamp() - job.launched_at) / 2
    for keys in ({"deadline": datetime.now(UTC)}, {"deadline": soon, "limits": {"deadline_seconds": 900}}):
        with pytest.raises(InputError, match="is past or leaves no time"):
            cloud.backend(**keys).check_deadline()


def test_notify_is_told_of_a_long_wait_once_and_of_the_end_and_text_stays_text(cloud, tmp_path, monkeypatch):
    awkward = "$(touch pwned) `touch pwned`; 한 '\""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(HIDDEN_NOTIFY, '{ echo "$GRAFT_OUT"; echo "$GRAFT_MESSAGE"; cat; } >>"$GRAFT_EVENT"')
    cloud.faults = {"up": itertools.repeat(lambda: cloud.on_heartbeat())}
    cloud.fates = [Outcome.of(JobError(f"{awkward}\0", "Correct it."))]
    control(tmp_path / awkward, policy={"limits": {"notify_seconds": 1e-9}})
    assert sorted(file.name for file in tmp_path.iterdir()) == [awkward, "failed", "waiting"]
    assert (tmp_path / "waiting").read_text(encoding="utf-8").count("has waited") == 2
    assert (tmp_path / "failed").read_text(encoding="utf-8").count(awkward) == 5


@pytest.mark.parametrize(("command", "says"), [("sleep 600", "was killed"), ("no-such-program", "exit code 127")])
def test_a_notify_command_that_hangs_or_fails_stops_nothing(cloud, tmp_path, monkeypatch, command, says):
    monkeypatch.setenv(HIDDEN_NOTIFY, command)
    monkeypatch.setattr(notify, "TIMEOUT_SECONDS", 0.1 if says == "was killed" else 60)
    cloud.fates = [FINISHED]
    assert control(tmp_path)["state"] == "finished" and says in log_text(tmp_path)
