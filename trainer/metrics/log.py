"""Sends each step's line to every place that keeps metrics."""

import math
import time
from contextlib import ExitStack
from typing import Any, Protocol

from upath import UPath

from graft.core.storage import Json, is_local
from graft.trainer.metrics.jsonl import BucketLines, DiskLines
from graft.trainer.metrics.tensorboard import TensorBoard
from graft.trainer.metrics.weights_and_biases import wandb_run

DISK_FLUSH_SECONDS = 5
BUCKET_FLUSH_SECONDS = 60


class _Sink(Protocol):
    def write(self, line: Json) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class MetricsLog:
    """Logs metrics from one host, in a `with` block. Whatever an earlier attempt logged after `step` is dropped."""

    def __init__(self, out: UPath, step: int, wandb_project: str | None = None) -> None:
        self.out, self.step, self.wandb_project = out, step, wandb_project
        self.interval = DISK_FLUSH_SECONDS if is_local(out) else BUCKET_FLUSH_SECONDS

    def __enter__(self) -> "MetricsLog":
        with ExitStack() as stack:
            self.wandb = stack.enter_context(wandb_run(self.out, self.wandb_project)) if self.wandb_project else None
            self.sinks: list[_Sink] = []
            for kind in (DiskLines if is_local(self.out) else BucketLines, TensorBoard):
                self.sinks.append(kind(self.out, self.step))
                stack.callback(self.sinks[-1].close)
            self.stack = stack.pop_all()
        self.flushed = time.monotonic()
        return self

    def __exit__(self, *error: Any) -> None:
        self.stack.__exit__(*error)

    def write(self, line: Json) -> None:
        line = {key: _plain(value) for key, value in line.items()}
        for sink in self.sinks:
            sink.write(line)
        if self.wandb:
            self.wandb.log(line, step=line["step"], commit=True)
        if time.monotonic() - self.flushed >= self.interval:
            self.flush()

    def flush(self) -> None:
        """Once it returns, the lines written so far outlive this process and its machine."""
        for sink in self.sinks:
            sink.flush()
        self.flushed = time.monotonic()


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
