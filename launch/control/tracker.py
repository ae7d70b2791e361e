"""Turns a job's events into its log, its position and the account of its time, which `graft status` shows."""

import math
import time
from contextlib import suppress

from upath import UPath

from graft.core.errors import GraftError
from graft.core.output import read_record
from graft.core.progress import Display, Event, Lines, Message, Phase, Position, Restart
from graft.core.time_account import LINES, TimeAccount
from graft.launch.control.job_state import ControllerState, DriverState
from graft.launch.control.log import LogLine, LogWriter
from graft.launch.control.timeline import periods
from graft.pipeline.events import StageBegins


def time_so_far(
    driver: DriverState | None, controller: ControllerState | None, is_active: bool, is_working: bool = False
) -> dict[str, float]:
    """Returns the seconds of each line: what the last driver counted, and what has passed since it last wrote.

    `is_active` says that the job goes on, and `is_working` that this driver does.
    """
    driver = driver or DriverState()
    # graft 0.1.0 stored only the total and the useful seconds.
    counted = driver.time or {"step": driver.useful_seconds, "setup": max(0, driver.seconds - driver.useful_seconds)}
    seconds = dict.fromkeys(LINES, 0.0) | counted
    if is_working:
        seconds[driver.phase] += max(0, time.time() - driver.updated_at)
    elif controller:
        timeline = controller.timeline or [(controller.request.job.launched_at, "setup")]
        end = time.time() if is_active else controller.updated_at
        for began, ended, line in periods(timeline, driver.updated_at, end):
            died_unnoticed = began == driver.updated_at and not driver.outcome
            seconds["lost" if died_unnoticed else line] += ended - began
    return seconds


def last_driver(out: UPath) -> DriverState | None:
    """Returns the last driver's state. If it was killed, its run may have logged steps since it last wrote that."""
    driver = DriverState.read(out)
    if driver and not driver.outcome:
        run, key = out / (driver.stage or ""), f"{driver.stage}/train"
        with suppress(GraftError, OSError):  # the command says what is wrong with these files
            if (record := read_record(run)).get("command") == "train" and "result" not in record:
                from graft.trainer.metrics import read_metrics

                logged = max((line["step"] for line in read_metrics(run)), default=0)
                driver.reached[key] = max(logged, driver.reached.get(key, 0))
                driver.furthest[key] = max(logged, driver.furthest.get(key, 0))
    return driver


class ProgressTracker:
    """Keeps a driver's state up to date.

    The process that does the work times each `Phase`. Set-up is whatever time no other line has, so the lines always
    add up. Time is useful while a progress bar gets further than it has been in this attempt or an earlier one. Of
    training, only the time of new steps is, without their wait for data.
    """

    def __init__(self, state: DriverState, log: LogWriter) -> None:
        self.state, self._log = state, log
        self._bars = Display(Lines(lambda text: log.add(LogLine(text))))
        self._open_bars: list[str] = []
        self._last_advance = self._started = self._phase_began = time.monotonic()
        self._earlier_seconds = 0.0
        self._seconds = dict.fromkeys(LINES, 0.0)  # of the phases that have ended
        self._is_training = False
        self._step_seconds = 0.0  # of the training step under way, which is new work or lost work once it ends

    def resume(self, earlier: DriverState | None, controller: ControllerState | None, started_at: float | None) -> None:
        """Continues the counts of earlier attempts. `started_at` is when this one began, if it has no controller."""
        state, earlier_time = self.state, time_so_far(earlier, controller, is_active=started_at is None)
        if earlier is None:
            earlier = DriverState()
        elif not earlier.outcome or earlier.outcome.state != "finished":
            state.restarts += 1
        if state.step is None:
            state.step, state.steps, state.loss = earlier.step, earlier.steps, earlier.loss
        state.restarts += earlier.restarts
        state.lost_steps += earlier.lost_steps
        state.useful_seconds += earlier.useful_seconds
        state.furthest, state.reached = dict(earlier.furthest), dict(earlier.reached)
        self._seconds = {line: self._seconds[line] + earlier_time[line] for line in LINES}
        self._earlier_seconds = sum(earlier_time.values()) + (0 if started_at is None else time.time() - started_at)
        self._started = time.monotonic()
        self.update_seconds()

    def update_seconds(self) -> None:
        now, seconds = time.monotonic(), dict(self._seconds)
        seconds["step"] += self._step_seconds
        seconds[self.state.phase] += now - self._phase_began
        others = sum(seconds.values()) - seconds["setup"]
        total = max(others, self._earlier_seconds + now - self._started)
        self.state.seconds, self.state.time = total, seconds | {"setup": total - others}

    def account(self) -> TimeAccount:
        self.update_seconds()
        return TimeAccount(self.state.time, self.state.lost_steps)

    def on_event(self, event: Event) -> None:
        if isinstance(event, Position):
            self._bars.show(event)
            if event.unit == "steps":
                self._count_step(event)
            else:
                self._count_other_work(event)
            self._update_position(event)
        elif isinstance(event, Phase):
            self._count_phase(event)
        else:
            self._on_message(event)

    def _on_message(self, message: Message) -> None:
        self._log.add(LogLine.of(message))
        if isinstance(message, Restart):
            self.state.restarts += 1
        elif isinstance(message, StageBegins):
            self.state.stage, self.state.position = message.name, None

    def _count_phase(self, phase: Phase) -> None:
        if phase.ended == "step" and self._is_training:
            # Another host's wait is reported a step late, so it may come out of earlier steps.
            waited = min(phase.data_wait, self._step_seconds + phase.seconds + self._seconds["step"])
            self._step_seconds += phase.seconds - waited
            self._seconds["data_wait"] += waited
        else:
            self._seconds[phase.ended] += phase.seconds
        self.state.phase, self._phase_began = phase.line, time.monotonic()

    def _count_step(self, position: Position) -> None:
        state, key, step = self.state, self._key(position), int(position.done)
        is_complete = position.closed and step >= position.total and state.phase == "setup"  # not killed in its save
        if position.closed:
            self._end_training()
        elif not self._is_training:
            self._is_training = True
            state.lost_steps += max(0, state.reached.get(key, 0) - step)
        elif self._step_seconds >= 0:
            is_new = step > state.furthest.get(key, 0)
            self._seconds["step" if is_new else "lost"] += self._step_seconds
            state.useful_seconds += self._step_seconds if is_new else 0
            self._step_seconds = 0
        state.reached = state.reached | {key: step}  # a copy, as the heartbeat's thread reads the state
        self._keep_furthest(position, is_complete)
        if is_complete:
            state.reached = {other: step for other, step in state.reached.items() if other != key}

    def _end_training(self) -> None:
        """Counts the unfinished work of a run that was killed as lost. Any other run has ended its phases."""
        now = time.monotonic()
        if self.state.phase == "setup":
            self._seconds["step"] += self._step_seconds
            self.state.useful_seconds += min(0, self._step_seconds)
        else:
            self._seconds["lost"] += max(0, self._step_seconds + now - self._phase_began)
        self.state.phase, self._phase_began, self._step_seconds, self._is_training = "setup", now, 0, False

    def _count_other_work(self, position: Position) -> None:
        now = time.monotonic()
        is_new = position.done > self.state.furthest.get(self._key(position), 0)
        if position.label in self._open_bars:
            if is_new and not position.closed and not self._is_training:
                self.state.useful_seconds += now - self._last_advance
            self._keep_furthest(position, position.closed and position.done >= position.total)
        if not position.closed:
            self._last_advance = now

    def _keep_furthest(self, position: Position, is_complete: bool) -> None:
        key, furthest = self._key(position), dict(self.state.furthest)
        furthest[key] = max(position.done, furthest.get(key, 0))
        if is_complete:  # a later bar of this name is other work
            del furthest[key]
        self.state.furthest = furthest

    def _key(self, position: Position) -> str:
        return f"{self.state.stage}/{position.label}"

    def _update_position(self, position: Position) -> None:
        if position.label not in self._open_bars:
            self._open_bars.append(position.label)
        if position.label == self._open_bars[0]:  # the other bars are parts of this one
            self.state.position = {
                "label": position.label,
                "done": position.done,
                "total": position.total,
                "unit": position.unit,
                "eta_seconds": self._bars.seconds_left(position.label),
            }
        if position.unit == "steps":
            self.state.steps, self.state.step = int(position.total), int(position.done)
            loss = position.metrics.get("loss")
            if loss is not None and math.isfinite(loss):  # JSON has no NaN
                self.state.loss = float(loss)
        if position.closed:
            self._open_bars.remove(position.label)
