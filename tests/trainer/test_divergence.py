"""A run that diverges stops and keeps its last healthy state. A healthy one is never stopped."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from graft.core.errors import InputError, JobError
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture
from graft.trainer.divergence import Diverged, DivergenceDetector
from graft.trainer.run_state import RunState
from tests.support.tiny import tiny_config, tiny_model, tiny_tensors
from tests.support.training import losses, metrics, train_here, train_settings, weight_bytes

STEPS = 400
NOISE = np.random.default_rng(0).normal(size=STEPS + 1)


def simulate(loss_of, through_json=False, **changes):
    """Runs the detector. `loss_of(batch, step)` is the loss of step `batch`'s data with the weights before `step`."""
    config, run = TrainConfig(**train_settings("model", steps=STEPS, batch_size=1, **changes)), RunState()
    [stage] = run.plan(config)

    def batch_loss(first):
        assert not is_ahead or run.health.has_exploded
        return loss_of(first + 1, run.step + 1 + is_ahead)

    detector = DivergenceDetector(config, STEPS, batch_loss, lambda: True)
    for step in stage.steps:
        is_ahead = not detector.needs_weights(step, run.health)  # the loop has then started the next step
        run = run.after_step(config, stage, loss_of(step, step))
        run = replace(run, health=detector.check(step, run.health))
        if through_json:
            run = RunState.from_json(run.to_json(), step, {})
    return run


HEALTHY = {
    "small noisy batches": lambda batch, step: 3 + 2 * abs(NOISE[batch]),
    "a mix of easy and hard text": lambda batch, step: 0.1 if batch % 7 == 1 else 9,
    "one easy first batch": lambda batch, step: 0.1 if batch == 1 else 6,
    "harder text from some step on": lambda batch, step: 1 if batch < 100 else 8,
    "garbage in the last batch": lambda batch, step: 20 if batch == STEPS else 0.1,
    "a spike that recovers": lambda batch, step: 9 if 100 < step < 125 else 2,
    "a stage that starts worse": lambda batch, step: 2 if step < 200 else 3,
    "a few non-finite batches": lambda batch, step: math.nan if batch % 100 == 0 else 2,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_ends(name):
    assert simulate(HEALTHY[name]).health.healthy_step == STEPS


@pytest.mark.parametrize("through_json", [False, True])
@pytest.mark.parametrize(
    ("loss_of", "said", "healthy_step"),
    [
        (lambda batch, step: 2 if step <= 100 else 7, "has 7 after step 130", 99),
        (lambda batch, step: 11 if step == 1 else 30, "has 30 after step 31", 0),
        (lambda batch, step: 800 if 10 < step < 14 else 6, "has 800 after step 11", 9),
        (lambda batch, step: 2 if step <= 100 or step % 7 == 0 else 7, "has 7 after step 130", 99),
        (lambda batch, step: 2 if step <= 398 else 7, "has 7 after step 400", 397),
        (lambda batch, step: 2 + max(0, step - 100) / 64, "after step 232", 111),
        (lambda batch, step: 4.2 if step <= 100 else 7, "has 7 after step 400", 99),
        (lambda batch, step: math.nan if batch > 300 else 2 if step <= 50 else 2.35, "Steps 301 to 305", 300),
        (lambda batch, step: 2 if step <= 100 else math.nan, "Steps 101 to 105 were all non-finite", 99),
        (lambda batch, step: math.nan if batch % 4 == 0 else 2, "21 of the first 84 steps", 83),
    ],
)
def test_a_diverged_run_stops_at_the_same_step_after_any_resume(loss_of, said, healthy_step, through_json):
    with pytest.raises(Diverged, match=said) as stop:
        simulate(loss_of, through_json)
    assert stop.value.healthy_step == healthy_step


def test_a_long_spike_can_be_waited_out():
    def loss_of(batch, step):
        return 9 if 100 < step < 150 else 2

    with pytest.raises(Diverged):
        simulate(loss_of)
    assert simulate(loss_of, max_high_loss_steps=60).step == STEPS


def test_the_last_healthy_state_is_saved_and_named(tiny, tmp_path):
    healthy = {"steps": 11, "learning_rate": 0.01}
    settings = {"steps": None, "checkpoint": {"every_steps": 3, "keep": 1}}
    with pytest.raises(JobError, match="has diverged") as stop:
        train_here(tiny, tmp_path / "out", **settings, stages=[healthy, {"steps": 50, "learning_rate": 50}])
    named = tmp_path / "out" / "checkpoints" / "11"
    assert re.search(r"healthy state is (.*)\.$", stop.value.cause)[1] == str(named)
    assert len(metrics(tmp_path / "out")) == 13 and not (tmp_path / "out" / "model").exists()
    assert max(int(folder.name) for folder in named.parent.iterdir() if folder.name.isdecimal()) == 11

    train_here(tiny, tmp_path / "calm", **settings, stages=[healthy])
    train_here(named, tmp_path / "from-named", **settings, stages=[healthy], restart=True)
    assert weight_bytes(tmp_path / "from-named") == weight_bytes(tmp_path / "calm")


def test_bad_steps_are_skipped_then_stop_the_run_until_passed_over(tiny, tmp_path, monkeypatch):
    out, read = tmp_path / "out", Mixture.batch

    def poisoned(self, numbers):
        batch = read(self, numbers)
        if numbers[0] // 8 + 1 in (2, 5, 6, 7):
            batch.targets[0, 0] = 10**6  # past the vocabulary, which gives NaN
        return batch

    monkeypatch.setattr(Mixture, "batch", poisoned)
    settings = {"steps": 40, "max_bad_steps": 3, "checkpoint": {"every_steps": 20, "keep": 1}}
    with pytest.raises(JobError, match=r"(?s)Steps 5 to 7 .*skip_steps: \[\[5, 7\]\]"):
        train_here(tiny, out, **settings)
    assert [line["step"] for line in metrics(out) if line.get("skipped") == "non-finite"] == [2, 5, 6, 7]
    assert [folder.name for folder in (out / "checkpoints").iterdir()] == ["4"]

    result = train_here(tiny, out, **settings, skip_steps=[[5, 7]])
    assert [line.get("skipped") for line in metrics(out)][4:9] == ["skip_steps"] * 3 + [None] * 2
    assert (result["skipped_steps"], result["tokens"]) == (4, 36 * 8 * 32) and losses(out)[-1] < losses(out)[0]
    assert [folder.name for folder in (out / "checkpoints").iterdir()] == ["40"]


def test_a_model_with_a_non_finite_weight_is_refused(tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["model.embed_tokens.weight"][1] = np.nan
    with pytest.raises(InputError, match="has non-finite weights"):
        train_here(tiny_model(tmp_path / "model", tensors=tensors), tmp_path / "out")
