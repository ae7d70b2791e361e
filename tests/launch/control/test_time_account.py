"""A job's time, over all its attempts, on a simulated clock. And `graft wait`."""

from types import SimpleNamespace

import pytest

from graft.core import progress
from graft.core.errors import CheckFailed, InputError, JobError, Stopped
from graft.core.output import Output
from graft.core.progress import Phase, Position, Restart
from graft.core.storage import locate
from graft.launch.control import status as status_module
from graft.launch.control.job_state import (
    ControllerRequest,
    ControllerState,
    DriverState,
    JobRecord,
    Outcome,
    StateWriter,
)
from graft.launch.control.log import LogWriter
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import wait_for_outcome
from graft.launch.control.timeline import launch_timeline, marked
from graft.launch.control.tracker import ProgressTracker, last_driver, time_so_far
from tests.support.command import graft


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now, time=lambda: clock.now)
    for module in ("launch.control.tracker", "launch.control.timeline", "core.progress"):
        monkeypatch.setattr(f"graft.{module}.time", clock)
    return clock


class Driver:
    def __init__(self, clock, folder, earlier, controller, started_at=None):
        self.clock, self.state = clock, DriverState()
        self.tracker = ProgressTracker(self.state, LogWriter(locate(folder)))
        self.tracker.resume(earlier, controller, started_at)

    def spend(self, line, seconds, then, data_wait=0):
        self.clock.now += seconds
        self.tracker.on_event(Phase(then, line, seconds, data_wait))

    def train(self, first, last):
        """Takes 5 s to load, 20 s to compile, and for each step 2 s and 1 s of waiting for data."""
        self.clock.now += 5
        self.tracker.on_event(Position("train", first, 100, "steps"))
        self.spend("setup", 0, then="compile")
        self.spend("compile", 20, then="step")
        for step in range(first + 1, last + 1):
            self.spend("step", 3, then="step", data_wait=1)
            self.tracker.on_event(Position("train", step, 100, "steps", "loss 9 is text", metrics={"loss": 1 / step}))

    def heartbeat(self):
        self.tracker.update_seconds()
        self.state.updated_at = self.clock.now
        return self.state


def new_controller(clock, earlier=None):
    job = JobRecord(command="train", settings={}, out="out", launched_at=clock.now)
    timeline = launch_timeline(*((earlier.timeline, earlier.updated_at) if earlier else ([], 0)), clock.now)
    request = ControllerRequest(job=job, parts=["cluster"], digest="")
    return ControllerState(request=request, part="cluster", timeline=timeline)


def wait(clock, controller, **seconds):
    for line, amount in seconds.items():
        controller.timeline = marked(controller.timeline, line)
        clock.now += amount
    controller.updated_at = clock.now


def test_the_lines_add_up_over_queues_restarts_preemptions_and_launches(clock, tmp_path):
    never_granted = new_controller(clock)
    wait(clock, never_granted, queue=500)
    clock.now += 9000  # stopped
    controller = new_controller(clock, never_granted)
    wait(clock, controller, queue=300, setup=60)
    assert time_so_far(None, controller, is_active=True)["queue"] == 800

    first = Driver(clock, tmp_path, None, controller)
    first.train(0, 30)
    clock.now += 40  # a worker hangs
    first.tracker.on_event(Position("train", 30, 100, "steps", closed=True))
    first.tracker.on_event(Restart("Host 0 stalled.", kind="stalled", host=0))
    first.train(20, 40)
    first.heartbeat()
    clock.now += 7  # until the controller sees that the slice has gone
    wait(clock, controller, queue=100, setup=60)

    second = Driver(clock, tmp_path, first.state, controller)
    second.train(35, 50)
    second.spend("step", 0, then="save")
    second.spend("save", 11, then="setup")
    second.tracker.on_event(Position("train", 50, 100, "steps", metrics={"loss": float("nan")}, closed=True))
    state = second.heartbeat()
    state.outcome = Outcome.stopped()
    wait(clock, controller, setup=9)  # releasing the slice

    seconds = time_so_far(state, controller, is_active=False)
    assert seconds == {
        "queue": 900,
        "setup": 2 * 60 + 3 * 5 + 9,
        "compile": 3 * 20,
        "step": 50 * 2,
        "data_wait": 65,
        "save": 11,
        "eval": 0,
        "lost": 15 * 2 + 40 + 7,
    }
    assert sum(seconds.values()) == clock.now - 1000 - 9000
    assert (state.step, state.loss, state.restarts, state.lost_steps, state.useful_seconds) == (50, 0.02, 2, 15, 100)

    clock.now += 9000
    local = Driver(clock, tmp_path, state, controller, started_at=clock.now - 3).heartbeat()
    assert local.time == seconds | {"setup": seconds["setup"] + 3}


def test_a_kill_during_the_last_save_loses_the_steps_since_the_one_before(clock, tmp_path):
    driver = Driver(clock, tmp_path, None, None, started_at=clock.now)
    driver.train(0, 100)
    driver.spend("step", 0, then="save")
    driver.tracker.on_event(Position("train", 100, 100, "steps", closed=True))
    driver.train(90, 100)
    assert (driver.heartbeat().lost_steps, driver.state.time["lost"], driver.state.useful_seconds) == (10, 20, 200)


def test_a_record_without_lines_keeps_its_total():
    seconds = time_so_far(DriverState(seconds=50, useful_seconds=30, outcome=Outcome.stopped()), None, False)
    assert {line: amount for line, amount in seconds.items() if amount} == {"setup": 20, "step": 30}


def test_a_killed_drivers_last_steps_are_known_from_the_metrics(clock, tmp_path):
    out = locate(tmp_path)
    with Output(out, "train").claim():
        StateWriter(out, DriverState(reached={"None/train": 6})).flush()
    (out / "metrics.jsonl").write_text("".join(f'{{"step": {step}}}\n' for step in range(1, 10)), encoding="utf-8")
    driver = Driver(clock, tmp_path, last_driver(out), None, started_at=clock.now)
    driver.train(5, 10)
    assert (driver.heartbeat().lost_steps, driver.state.time["lost"], driver.state.time["step"]) == (4, 8, 2)


def test_a_merges_work_is_in_the_step_line(clock, tmp_path):
    driver = Driver(clock, tmp_path, None, None, started_at=clock.now)
    with progress.filtered(driver.tracker.on_event), progress.spending("step"):
        with progress.progress("merge", 2, "bytes") as bar:
            clock.now += 30
            bar.advance()
        assert driver.heartbeat().time["step"] == 30
    assert (driver.heartbeat().time["step"], driver.state.useful_seconds, driver.state.seconds) == (30, 30, 30)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (None, 0),
        (CheckFailed("A cause.", "A fix."), 1),
        (InputError("A cause.", "A fix."), 2),
        (JobError("A cause.", "A fix."), 3),
        (Stopped("A cause.", "A fix."), 3),
        (KeyboardInterrupt(), 130),
    ],
)
def test_wait_ends_with_the_jobs_code_and_calls_no_stop_an_error(tmp_path, error, code):
    def work():
        with Output(tmp_path, "merge").claim() as output:
            if error:
                raise error
            return output.finish({})

    try:
        StatusReporter(locate(tmp_path)).run(work)
    except BaseException as raised:
        assert raised is error
    is_stop = isinstance(error, Stopped | KeyboardInterrupt)
    assert ("error:" in graft("wait", tmp_path, code=code).stderr) == (code != 0 and not is_stop)
    assert (status_module.status(locate(tmp_path))["state"] == "stopped") == is_stop


@pytest.mark.parametrize("outcome", [Outcome(state="finished"), None])
def test_wait_goes_on_until_the_job_ends_or_its_process_dies(tmp_path, monkeypatch, outcome):
    out, polls = locate(tmp_path), []
    with Output(out, "merge").claim():
        writer = StateWriter(out, DriverState(out=str(out)))
        writer.flush()

    def one_poll(interval):
        polls.append(interval)
        if len(polls) == 3:
            writer.state.outcome = outcome
            writer.flush()
            monkeypatch.setattr(DriverState, "is_alive", lambda state: False)

    monkeypatch.setattr("graft.launch.polling.PollInterval.wait", one_poll)
    ended = wait_for_outcome(out)
    assert len(polls) == 3 and (ended == outcome if outcome else ended.error.exit_code == 3)
