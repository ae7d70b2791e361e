"""The loop runs a step ahead of the host, and says where its time goes."""

import math
import signal
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from graft.core.errors import Interrupted
from graft.core.progress import Position, filtered
from graft.core.storage import locate
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import status
from graft.trainer import checkpoint, hooks, orbax_arrays
from graft.trainer.data import Mixture
from graft.trainer.evaluation.validation import Validate
from graft.trainer.step_queue import StepQueue
from graft.trainer.train_step import TrainStep
from tests.support.tiny import SAMPLE, tiny_model
from tests.support.training import losses, metrics, train_here, weight_bytes

SETTINGS = {"steps": 10, "checkpoint": {"every_steps": 6}}
VALID = {"valid": {"en": str(SAMPLE / "en.valid.jsonl")}, "evaluation": {"every_steps": 4, "max_bytes": 2000}}


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    monkeypatch.setattr(hooks, "LONG_STEP_SECONDS", math.inf)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("loop") / "model")


@pytest.fixture(scope="module")
def step_by_step(model):
    """A run that saves after every step, and so never runs ahead."""
    train_here(model, model.parent / "run", **SETTINGS | VALID | {"checkpoint": {"every_steps": 1}})
    return model.parent / "run"


def at_each_step(action):
    def accept(event):
        if isinstance(event, Position) and event.label == "train" and event.metrics:
            action(event.done)
        return True

    return filtered(accept)


def sigterm_after(last):
    return at_each_step(lambda step: signal.raise_signal(signal.SIGTERM) if step == last else None)


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: action() or original(*arguments))


def test_the_next_step_starts_first_unless_the_state_is_needed(model, step_by_step, tmp_path, monkeypatch):
    started, ahead = [], []
    before(monkeypatch, StepQueue, "start", lambda: started.append(1))
    with at_each_step(lambda step: ahead.append(step) if len(started) > step else None):
        train_here(model, tmp_path, **SETTINGS | VALID)
    assert ahead == [2, 3, 5, 7, 9]
    for key in ("loss", "gradient_norm", "bits_per_byte/en"):
        assert [line.get(key) for line in metrics(tmp_path)] == [line.get(key) for line in metrics(step_by_step)]
    assert weight_bytes(tmp_path) == weight_bytes(step_by_step)


def test_a_stop_saves_the_step_that_has_started_and_a_tight_memory_changes_nothing(
    model, step_by_step, tmp_path, monkeypatch
):
    monkeypatch.setattr(orbax_arrays, "host_memory", lambda: 1000)
    with sigterm_after(3), pytest.raises(Interrupted, match="after step 4, which is saved"):
        train_here(model, tmp_path, **SETTINGS)
    assert losses(tmp_path) == losses(step_by_step)[1:5]  # which has a step 0

    monkeypatch.setattr(hooks, "LONG_STEP_SECONDS", 0)  # so no step starts ahead
    with sigterm_after(7), pytest.raises(Interrupted, match="after step 7, which is saved"):
        train_here(model, tmp_path, **SETTINGS)
    train_here(model, tmp_path, **SETTINGS)
    assert weight_bytes(tmp_path) == weight_bytes(step_by_step)


@pytest.mark.parametrize(
    ("memory", "limits"), [(12_000, (None, None)), (8_000, (2_000, None)), (6_000, (1_500, 1_500)), (900, (401, 401))]
)
def test_a_save_is_limited_only_as_far_as_the_hosts_memory_needs(memory, limits):
    arrays = {str(number): jax.device_put(np.zeros(100, np.float32)) for number in range(10)}
    assert orbax_arrays.memory_limits(arrays, memory) == limits


def test_each_planted_delay_shows_in_its_own_line(model, tmp_path, monkeypatch):
    hour, skipped = 3600, []
    clock = SimpleNamespace(
        time=time.time,
        monotonic=lambda: time.monotonic() + sum(skipped),
        perf_counter=lambda: time.perf_counter() + sum(skipped),
    )
    for module in ("core.progress", "launch.control.tracker", "trainer.step_queue"):
        monkeypatch.setattr(f"graft.{module}.time", clock)
    monkeypatch.setattr("graft.trainer.train.prefetch", lambda batches: batches)  # as when reading cannot keep up
    before(monkeypatch, Mixture, "batch", lambda: skipped.append(hour))
    before(monkeypatch, TrainStep, "lower", lambda: skipped.append(3 * hour))
    before(monkeypatch, checkpoint, "save_arrays", lambda: skipped.append(2 * hour))
    before(monkeypatch, Validate, "_summed_loss", lambda: skipped.append(5 * hour))
    monkeypatch.setattr(StepQueue, "start", lambda queue, *rest, start=StepQueue.start: _in_turn(start, queue, *rest))

    StatusReporter(locate(tmp_path)).run(lambda: train_here(model, tmp_path, **SETTINGS | VALID))
    job = status(locate(tmp_path))
    hours = {line: round(seconds / hour) for line, seconds in job["time"].items() if round(seconds / hour)}
    assert hours.pop("setup", 0) <= 1  # the checks read a sample of the data
    assert hours == {"data_wait": 10, "compile": 3, "save": 4, "eval": 20}
    assert job["time"]["lost"] == job["lost_steps"] == 0 and 0 < job["useful_share"] < 0.01
    assert [round(8 * 32 / line["tokens_per_second"] / hour) for line in metrics(tmp_path)[1:]] == [1] * 10


def _in_turn(start, queue, *arguments):
    """Starts a step, and lets it end before the clock jumps again."""
    state = start(queue, *arguments)
    queue._started[-1].fetched.result()
    return state
