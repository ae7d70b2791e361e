"""The timeouts, retry limits and deadline of a job. These are keys of every cluster file."""

import math
from datetime import UTC, datetime
from typing import Any, Self

from pydantic import AwareDatetime, NonNegativeInt, PositiveFloat, ValidationError, field_serializer, field_validator

from graft.core.config import Config


class Retries(Config):
    """How many restarts in a row are allowed. Getting further than ever before resets the counts."""

    preemptions: NonNegativeInt = 100
    crashes: NonNegativeInt = 3
    bad_hardware: NonNegativeInt = 3


class Limits(Config):
    frozen_seconds: PositiveFloat = 30  # with no heartbeat and no use of the CPU
    step_seconds: PositiveFloat = 120  # for a training step
    quiet_seconds: PositiveFloat = 1800  # with no progress in anything else, such as loading, compiling or saving
    busy_seconds: PositiveFloat = 7200  # for a task that uses the CPU but reports no progress
    node_seconds: PositiveFloat = 120  # for a lost node to come back
    unreachable_seconds: PositiveFloat = 900  # for rented hosts that do not answer, or are being repaired
    deadline_seconds: PositiveFloat = 1800  # to save, export and release before `deadline`
    notify_seconds: PositiveFloat = 3600  # of waiting, before `notify` says so


class Policy(Config):
    retries: Retries = Retries()
    limits: Limits = Limits()
    deadline: AwareDatetime | None = None

    @field_validator("deadline", mode="wrap")
    @classmethod
    def _with_a_time_zone(cls, given: Any, check: Any) -> datetime | None:
        """Refuses a time that two machines could read differently, and a number, which would count from 1970."""
        try:
            if given is None or ":" in str(given):
                deadline = check(given)
                return deadline and deadline.astimezone(UTC)
        except (ValidationError, OverflowError):
            pass
        raise ValueError("Write a date, a time and its time zone, as in 2027-02-01T00:00Z or 2027-02-01T09:00+09:00")

    @field_serializer("deadline")
    def _as_text(self, deadline: datetime | None) -> str | None:
        return deadline.isoformat() if deadline else None

    def for_launch(self, moment: float) -> Self:
        """Returns the policy of a launch. Unless the file says otherwise, at most half its time goes to wrapping up."""
        if not self.deadline or "deadline_seconds" in self.limits.model_fields_set:
            return self
        seconds = min(self.limits.deadline_seconds, max(1, (self.deadline.timestamp() - moment) / 2))
        return self.model_copy(update={"limits": self.limits.model_copy(update={"deadline_seconds": seconds})})

    @property
    def wrap_up_time(self) -> float:
        """When the work must stop, as `time.time()` counts, in order to save and export before the deadline."""
        return self.deadline.timestamp() - self.limits.deadline_seconds if self.deadline else math.inf

    @property
    def release_time(self) -> float:
        """When the cluster is released, whatever it is doing. Deleting it takes a while, too."""
        return self.wrap_up_time + self.limits.deadline_seconds * 5 / 6
