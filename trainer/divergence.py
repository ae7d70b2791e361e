"""Tells a run that has diverged from one whose data is only noisy or hard.

A high loss alone is no proof, since the batch may be at fault. So the run remembers a baseline: an earlier batch, with
the loss that it had then. When losses stay high, that batch is scored again, and only a far worse score stops the run.
All of this depends on nothing but the losses, and is saved with each checkpoint.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from graft.trainer.config import TrainConfig

WINDOW = 10  # steps
NORMAL_MARGIN = 0.2  # nats above the baseline
SOUND_MARGIN = 0.5  # nats by which sound weights may score the baseline worse, as after a new warm-up
FINAL_MARGIN = 1.5  # nats by which the final weights may score the baseline worse
EXPLOSION_MARGIN = 50  # nats above the baseline, which no spike that recovers reaches
MAX_NON_FINITE_SHARE = 0.1

_LOWER_THE_RATE = "start a new run with a lower learning rate"
_by_loss = attrgetter("loss")


class BatchLoss(NamedTuple):
    first_sequence: int
    loss: float


@dataclass(frozen=True)
class Health:
    """What a run's losses have shown so far."""

    healthy_step: int = 0  # the last step whose weights went on to give a normal loss
    baseline: BatchLoss | None = None  # the hardest batch of the best window, or else the first batch
    recent: tuple[BatchLoss, ...] = ()
    high_loss_steps: int = 0  # since a normal loss, or since the baseline was last scored
    non_finite_steps: int = 0
    non_finite_streak: tuple[int, ...] = ()  # the steps since the last finite one

    def after_loss(self, step: int, batch: BatchLoss) -> "Health":
        recent, baseline = (*self.recent, batch)[-WINDOW:], self.baseline or batch
        if len(recent) == WINDOW:
            baseline = min(baseline, max(recent, key=_by_loss), key=_by_loss)
        health = replace(self, baseline=baseline, recent=recent, non_finite_streak=())
        # The losses of a run that has blown up swing widely, and may touch a normal value by chance.
        if health.is_normal(batch.loss) and not health.has_recent_spike:
            return replace(health, healthy_step=step - 1, high_loss_steps=0)
        return replace(health, high_loss_steps=self.high_loss_steps + 1)

    def after_non_finite(self, step: int) -> "Health":
        streak = (*self.non_finite_streak, step)
        return replace(self, non_finite_steps=self.non_finite_steps + 1, non_finite_streak=streak)

    @property
    def has_exploded(self) -> bool:
        """Whether the last loss is so high that waiting is no use. Huge weights may soon give a flat, harmless loss."""
        return self.baseline is not None and self.recent[-1].loss > self.baseline.loss + EXPLOSION_MARGIN

    @property
    def has_recent_spike(self) -> bool:
        return any(self.is_far_worse(batch.loss) for batch in self.recent)

    def is_normal(self, loss: float) -> bool:
        return self.is_within(NORMAL_MARGIN, loss)

    def is_within(self, margin: float, loss: float) -> bool:
        return self.baseline is not None and loss <= self.baseline.loss + margin

    def is_far_worse(self, loss: float) -> bool:
        """Whether a loss is above the baseline by half of it plus one nat, or by three nats. NaN is far worse."""
        return self.baseline is None or not loss <= self.baseline.loss + min(self.baseline.loss / 2 + 1, 3)


class Diverged(Exception):
    """The run must stop. The trainer saves the state of `healthy_step`, and then tells the user."""

    def __init__(self, cause: str, fix: str, healthy_step: int) -> None:
        super().__init__(cause)
        self.cause, self.fix, self.healthy_step = cause, fix, healthy_step


@dataclass(frozen=True)
class DivergenceDetector:
    config: TrainConfig
    last_step: int
    batch_loss: Callable[[int], float]  # of the present weights, on the batch that starts at a sequence
    has_finite_weights: Callable[[], bool]

    def needs_weights(self, step: int, health: Health) -> bool:
        """Whether `check` may score the weights after a step, given the health before it.

        Only an explosion comes with no sign. It may be judged by the weights of the step after it.
        """
        return (
            step == self.last_step
            or health.high_loss_steps + 1 >= self._patience
            or health.has_recent_spike
            or self._non_finite_cause(step, health.after_non_finite(step)) is not None
        )

    def check(self, step: int, health: Health) -> Health:
        """Judges the run after a step. Returns its health, or raises `Diverged`."""
        self._check_non_finite(step, health)
        if step == self.last_step:
            return self._check_end(step, health)
        if health.high_loss_steps < self._patience and not health.has_exploded:
            return health
        loss = self._score_baseline(step, health)
        if health.is_normal(loss):  # so the data has become harder
            health = replace(health, healthy_step=step, baseline=max(health.recent, key=_by_loss))
        elif health.is_within(SOUND_MARGIN, loss):  # the baseline stays, so that a slow drift still shows
            health = replace(health, healthy_step=step)
        return replace(health, high_loss_steps=0)

    @property
    def _patience(self) -> int:
        return self.config.max_high_loss_steps or min(max(30, self.last_step // 50), 200)

    def _non_finite_cause(self, step: int, health: Health) -> str | None:
        """Says why the non-finite steps so far are too many, if they are."""
        streak = health.non_finite_streak
        # In a long run the share is of the steps so far, so that it does not waste a tenth of its budget first.
        allowed = max(2, MAX_NON_FINITE_SHARE * min(self.last_step, max(step, 200)))
        if len(streak) >= self.config.max_bad_steps or (streak and step == self.last_step and not health.baseline):
            return f"Steps {streak[0]} to {step} were all non-finite."
        if streak and health.non_finite_steps > allowed:
            return f"{health.non_finite_steps} of the first {step} steps were non-finite, and were skipped."
        return None

    def _check_non_finite(self, step: int, health: Health) -> None:
        cause, streak = self._non_finite_cause(step, health), health.non_finite_streak
        if cause is None:
            return
        if health.baseline and health.is_within(SOUND_MARGIN, self.batch_loss(health.baseline.first_sequence)):
            fix = (
                f"If the data is at fault, add `skip_steps: [[{streak[0]}, {step}]]`, or a wider range, and run again."
            )
            raise Diverged(cause, f"{fix} Otherwise {_LOWER_THE_RATE}.", streak[0] - 1)
        raise Diverged(cause, f"Check the model with `graft inspect`, and {_LOWER_THE_RATE}.", health.healthy_step)

    def _check_end(self, step: int, health: Health) -> Health:
        if health.recent and not any(health.is_within(FINAL_MARGIN, batch.loss) for batch in health.recent):
            self._score_baseline(step, health, FINAL_MARGIN)
        elif health.has_recent_spike or (health.baseline and health.non_finite_streak):
            self._score_baseline(step, health)
        if not self.has_finite_weights():
            cause = f"The weights are not finite after step {step}."
            raise Diverged(cause, f"{_LOWER_THE_RATE.capitalize()}.", health.healthy_step)
        return replace(health, healthy_step=step, high_loss_steps=0)

    def _score_baseline(self, step: int, health: Health, margin: float = math.inf) -> float:
        """Returns the baseline's loss with the present weights. Raises if that is far worse, or worse by `margin`."""
        assert health.baseline
        loss = self.batch_loss(health.baseline.first_sequence)
        if health.is_within(margin, loss) and not health.is_far_worse(loss):
            return loss
        cause = f"The run has diverged: a batch that had a loss of {health.baseline.loss:.3g} has {loss:.3g} after step"
        skip = f"`skip_steps: [[{health.healthy_step + 1}, {step}]]`"
        fix = f"{_LOWER_THE_RATE.capitalize()}. If the data is at fault, add a part of {skip} and run again."
        if step < self.last_step and not health.has_exploded:
            fix += " To wait longer for the loss to recover, raise `max_high_loss_steps`."
        raise Diverged(f"{cause} {step}.", fix, health.healthy_step)
