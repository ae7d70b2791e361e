"""How a driver ends early: before a deadline, and when the controller wants it on other nodes."""

import signal
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from graft.core.config import validate
from graft.core.errors import DeadlineReached, GraftError
from graft.core.hosts import THIS_PROCESS
from graft.core.progress import Position, filtered
from graft.core.storage import locate
from graft.launch.control import deadline
from graft.launch.control.job import Job
from graft.launch.control.job_state import ControllerRequest, ControllerState, DriverState, JobRecord, StateWriter
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.restart import request_restart, restart_reason
from graft.launch.failures import FailureKind
from graft.launch.policy import Policy
from graft.models.lookup import open_model
from graft.models.writing.completion import is_complete
from graft.pipeline.commands import TrainCommand
from graft.trainer.config import TrainConfig
from graft.weights.training import saved_steps
from tests.support.tiny import load_tensors, tiny_model
from tests.support.training import train_settings

STEPS = 12


def test_a_deadline_saves_and_exports_a_model_and_the_run_can_go_on(tmp_path, monkeypatch):
    base = tiny_model(tmp_path / "base", num_hidden_layers=1)
    settings = train_settings(base, steps=STEPS, batch_size=2, checkpoint={"every_steps": 999})
    job = Job(TrainCommand(validate(TrainConfig, settings, "the test")), str(out := tmp_path / "out"))
    policy = Policy(deadline=datetime.now(UTC) + timedelta(days=1))
    clock, sent, send_sigterm = SimpleNamespace(now=time.time()), [], deadline.send_sigterm
    monkeypatch.setattr(deadline, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(deadline, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(deadline, "send_sigterm", lambda: sent or (send_sigterm(), sent.append(True)))

    def reach_the_moment_at_step_2(event):
        if isinstance(event, Position) and (event.label, event.done) == ("train", 2):
            clock.now = policy.deadline.timestamp() - 1800
            while not sent:
                time.sleep(0.01)
        return True

    work = partial(job.command.run, job.out, THIS_PROCESS)
    with filtered(reach_the_moment_at_step_2), pytest.raises(DeadlineReached) as first:
        deadline.run_until_deadline(job, policy, work)
    [step] = saved_steps(locate(out / "checkpoints"))
    model = out / "unfinished" / f"step-{step}"
    assert 2 <= step < STEPS and f"The model after step {step} of {STEPS} is in {model}." in first.value.cause
    assert FailureKind.of(first.value).retry_key is None and first.value.exit_code == 3
    assert not (out / "model").exists() and not is_complete(locate(out))
    exported, saved = load_tensors(model), open_model(out / "checkpoints" / str(step)).weights
    assert exported.keys() == load_tensors(base).keys() and (model / "tokenizer.json").exists()
    assert all(np.array_equal(values, saved.read(name)) for name, values in exported.items())

    with pytest.raises(DeadlineReached) as late:  # a driver that starts too late does no work
        deadline.run_until_deadline(job, policy, pytest.fail)
    assert late.value.cause == first.value.cause

    clock.now = time.time()
    assert deadline.run_until_deadline(job, policy, work)["steps"] == STEPS and (model / "config.json").exists()


def test_a_driver_ends_as_resized_only_for_a_request_to_its_own_attempt(tmp_path):
    out = locate(tmp_path)
    request = ControllerRequest(job=JobRecord(command="run", settings={}, out=str(out)), parts=["cluster"], digest="")
    StateWriter(out, ControllerState(request=request, part="cluster", attempt=2)).flush()
    request_restart(out, 1, "For an earlier driver.")
    assert restart_reason(out, 2) is None

    def work():
        request_restart(out, 2, "A second slice is ready.")
        time.sleep(600)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(GraftError, match="A second slice is ready"):
        StatusReporter(out, 2).run(work)
    outcome = DriverState.read(out).outcome
    assert (outcome.state, outcome.retry_key, signal.getsignal(signal.SIGTERM)) == ("resized", None, handler)
