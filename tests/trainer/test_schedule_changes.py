"""How the learning rate goes on when a run's schedule changes."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graft.commands.branch import _cooldown
from graft.trainer.config import TrainConfig
from graft.trainer.run_state import RunState


def config(steps, **optimizer):
    return TrainConfig(
        model="a", data="a.txt", steps=steps, optimizer={"learning_rate": 1, "warmup_steps": 5} | optimizer
    )


def rates_after(step, old, new):
    run = RunState()
    for _ in range(step):
        run = run.after_step(old, run.plan(old)[0], 1.0)
    [stage] = RunState.from_json(run.with_schedule_of(new).to_json(), step, {}).plan(new)
    return [run.learning_rate, *map(stage.learning_rate, stage.steps[step:])]


@given(st.integers(6, 60), st.integers(4, 39), st.sampled_from(["cosine", "wsd"]))
def test_a_shorter_budget_decays_from_the_present_rate_to_the_floor_without_a_jump(step, left, schedule):
    rates = rates_after(step, config(100, schedule=schedule), config(step + left, schedule=schedule))
    drops = [one - other for one, other in pairwise(rates)]
    assert rates[-1] == pytest.approx(0.1) and min(drops) >= -1e-3
    assert max(drops) <= 2 * 0.9 / min(left, 0.2 * (step + left - 6))


def test_a_shorter_plateau_is_the_schedule_that_the_run_could_have_had():
    new = config(60, schedule="wsd")
    assert rates_after(30, config(100, schedule="wsd"), new) == rates_after(30, new, new)


def test_a_lower_peak_holds_at_once_and_a_higher_one_is_warmed_up_to():
    old = config(100)
    assert rates_after(40, old, config(100, learning_rate=0.5))[1:] == pytest.approx(
        [r / 2 for r in rates_after(40, old, old)[1:]]
    )
    higher = rates_after(40, config(100, schedule="constant"), config(100, schedule="constant", learning_rate=2))
    assert higher[:12] == pytest.approx([1 + step / 10 for step in range(11)] + [2])


@pytest.mark.parametrize(
    ("written", "tokens"), [("20B", 20 * 10**9), ("1.5m", 1_500_000), ("2 T", 2 * 10**12), ("7", 7)]
)
def test_a_budget_may_have_a_suffix(written, tokens):
    assert TrainConfig(model="a", data="a.txt", stages=[{"tokens": written}]).stages[0].tokens == tokens


def test_a_stage_in_tokens_keeps_its_steps_though_its_batch_has_grown():
    def staged(batch_size):
        return TrainConfig(model="a", data="a", sequence_length=32, batch_size=batch_size, stages=[{"tokens": 1100}])

    run = RunState()
    for settings in [staged(4)] * 6 + [staged(32)]:
        run = run.after_step(settings, run.plan(settings)[0], 1.0)
    assert run.last_step(staged(32)) == run.last_step(staged(4)) == 7


def test_a_cooldown_after_a_shortening_is_linear_and_a_shortened_plateau_keeps_its_last_step():
    run = RunState()
    for settings in [config(60)] * 10 + [config(20)] * 4:
        run = run.with_schedule_of(settings)
        run = run.after_step(settings, run.plan(settings)[0], 1.0)
    cooled = TrainConfig(**config(20).model_dump() | _cooldown(config(20), run, 5))
    [stage] = run.with_schedule_of(cooled).plan(cooled)
    assert [stage.learning_rate(step) / run.learning_rate for step in range(15, 20)] == pytest.approx(
        [0.8, 0.6, 0.4, 0.2, 0]
    )
    shortened = config(23, schedule="wsd")
    plateau = RunState(step=20, learning_rate=1, peak_rate=1).with_schedule_of(shortened)
    assert plateau.plan(shortened)[0].step_before_decay == 20
