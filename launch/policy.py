"""The timeouts and retry limits of a job. These are keys of every cluster file."""

from pydantic import NonNegativeInt, PositiveFloat

from graft.core.config import Config


class Retries(Config):
    """How many restarts in a row are allowed. Getting further than ever before resets both counts."""

    preemptions: NonNegativeInt = 100
    crashes: NonNegativeInt = 3


class Limits(Config):
    frozen_seconds: PositiveFloat = 30  # with no heartbeat and no use of the CPU
    step_seconds: PositiveFloat = 120  # for a training step
    quiet_seconds: PositiveFloat = 1800  # with no progress in anything else, such as loading, compiling or saving
    node_seconds: PositiveFloat = 120  # for a lost node to come back


class Policy(Config):
    retries: Retries = Retries()
    limits: Limits = Limits()
