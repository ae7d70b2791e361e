"""The keys of a Slurm cluster file."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveInt, StrictBool, field_validator, model_validator

from graft.core.config import Size
from graft.launch.clusters.gpus import GpuNodes

# Ray needs one task on each node, and graft needs to find the job, its output and its early SIGTERM.
_RESERVED = {"array", "error", "export", "job-name", "no-requeue", "ntasks", "ntasks-per-node", "output", "signal"}
_RESERVED |= {"gpus-per-task", "nodes", "open-mode", "requeue", "time", "wait", "wrap"}


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("An #SBATCH line cannot hold a line break or a control character")
    return text


OneLine = Annotated[str, AfterValidator(_one_line)]


class SlurmSettings(GpuNodes):
    cpus_per_node: PositiveInt | None = None  # without it, the job takes whole nodes
    memory: Size | None = None  # of each node
    time: str
    save_seconds: PositiveInt = 300
    partition: OneLine | None = None
    account: OneLine | None = None
    options: dict[str, StrictBool | OneLine] = Field(default_factory=dict)
    setup: str = ""
    python: str | None = None
    log_folder: str = "~/.cache/graft/slurm"

    @field_validator("options")
    @classmethod
    def _long_options(cls, options: dict[str, bool | str]) -> dict[str, bool | str]:
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"Write {name!r} as one of sbatch's long options without its dashes, as in qos: high")
            if name in _RESERVED:
                raise ValueError(f"Remove `{name}`: graft decides that itself")
        return options

    @field_validator("time")
    @classmethod
    def _slurm_time(cls, time: str) -> str:
        if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", time):
            raise ValueError("Write it as Slurm does: MINUTES, HH:MM:SS or DAYS-HH:MM:SS")
        return time

    @model_validator(mode="after")
    def _time_to_work(self) -> Self:
        if self.save_seconds > 65535:
            raise ValueError("Slurm takes a `save_seconds` of at most 65535")
        # Slurm may warn a minute early. A job warned at its start would requeue forever.
        limit = seconds(self.time)
        if 0 < limit <= self.save_seconds + 60:
            raise ValueError(f"`time` is {limit} seconds, which leaves none for work. Raise it or lower `save_seconds`")
        return self


def seconds(time: str) -> int:
    """Parses a time limit. To Slurm `5` and `5:00` are five minutes, but `1-5` and `1-5:00` are 29 hours."""
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
