"""The driver's side of a cluster file's `deadline`: it saves in time, and exports what has been trained so far."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from upath import UPath

from graft.core.errors import DeadlineReached, InputError, interruption_behind
from graft.core.progress import note, warn
from graft.core.storage import Json
from graft.launch.control.job import Job
from graft.launch.failures import send_sigterm
from graft.launch.policy import Policy

if TYPE_CHECKING:
    from graft.trainer.config import TrainConfig

UNFINISHED = "unfinished"  # a run's folder for these exports. Only a run that has taken all its steps writes `model`
POLL_SECONDS = 1


def run_until_deadline(job: Job, policy: Policy, work: Callable[[], Json]) -> Json:
    """Returns the result of `work` if it ends in time. If not, stops it, exports, and raises DeadlineReached."""
    moment = policy.wrap_up_time
    if policy.deadline is None:
        return work()
    if time.time() < moment:
        try:
            with _sigterm_from(moment):
                return work()
        except Exception as error:
            if time.time() < moment or not interruption_behind(error):
                raise
    cause = f"The job stopped unfinished, before its deadline of {policy.deadline:%Y-%m-%d %H:%M} UTC."
    exports = [_export_newest(config, run) for config, run in job.unfinished_training_runs()]
    fix = "To go on, change or remove `deadline` in the cluster file, and run the same command."
    raise DeadlineReached(" ".join([cause, *filter(None, exports)]), fix)


@contextmanager
def _sigterm_from(moment: float) -> Iterator[None]:
    """Sends SIGTERM to this process from `moment` on. It is repeated, since a library may swallow the exception."""
    ended = threading.Event()

    def watch() -> None:
        announced = False
        while not ended.wait(POLL_SECONDS):
            if time.time() >= moment:
                if not announced:
                    note("The deadline is near, so the job saves and stops.")
                    announced = True
                send_sigterm()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _export_newest(config: "TrainConfig", run: UPath) -> str | None:
    """Exports a run's newest checkpoint that can be read. Returns a sentence that names the model, if there is one."""
    from graft.commands.export import ExportConfig, export
    from graft.trainer.resume import RunHistory

    for checkpoint, state in RunHistory(run).intact_checkpoints():
        model = run / UNFINISHED / f"step-{state.step}"
        try:
            export(ExportConfig(model=str(checkpoint), format="hf", dtype=config.out_dtype), model)
        except InputError as error:
            warn(f"Step {state.step} could not be exported: {error.cause}")
        else:
            return f"The model after step {state.step} of {state.last_step(config)} is in {model}."
    return None
