"""The files in `OUT/.graft/` through which a job's command, controller and driver communicate.

A job has no other channel. Each field's `Key` is its stored name, which must not change without a new format version.
"""

import base64
import json
import os
import socket
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self

import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from upath import UPath

from graft import __version__
from graft.core.errors import (
    BadHardware,
    CheckFailed,
    DeadlineReached,
    GraftError,
    InputError,
    InputErrors,
    JobError,
    Stopped,
)
from graft.core.output import PRIVATE, writable
from graft.core.records import RecordFormat
from graft.core.storage import Json, is_file, is_local, locate, translate_storage_errors, write_whole
from graft.launch.clusters.backend import Driver
from graft.launch.control.log import LogLine, LogWriter
from graft.launch.environment import redact_secrets
from graft.launch.failures import RESUME, FailureKind, RetryKey
from graft.launch.polling import PollInterval
from graft.pipeline.commands import Part

SILENT_SECONDS = 90  # without a heartbeat for this long, a process on another machine counts as dead
DRIVER_MODULE = "graft.launch.control.driver"  # saved batch scripts and manifests start it by this name
_OUTCOME_MARKER = "graft-outcome-v1: "


def Key(name: str) -> Any:
    return Field(alias=name)


class StoredModel(BaseModel):
    model_config = ConfigDict(populate_by_name=True, defer_build=True)

    def to_json(self) -> Json:
        return self.model_dump(by_alias=True)


class JobRecord(StoredModel):
    """A job as it is stored, and as a driver gets it. Its settings stay JSON, so the controller imports no command."""

    # What the user asked for.
    command: Annotated[Literal["run", "train", "merge", "search", "bench"], Key("command")]
    settings: Annotated[dict[str, Json], Key("settings")]  # as a recipe's `stages`: {name: {command: its settings}}
    out: Annotated[str, Key("out")]
    options: Annotated[Json, Key("options")] = {}
    hosts: Annotated[int | None, Key("hosts")] = None
    directory: Annotated[str, Key("directory")] = Field(default_factory=os.getcwd)  # where relative paths start

    # What the launch found.
    version: Annotated[str, Key("graft")] = __version__
    launched_at: Annotated[float, Key("launched")] = Field(default_factory=time.time)
    policy: Annotated[Json, Key("policy")] = {}
    nodes: Annotated[int | None, Key("nodes")] = None  # to wait for
    local_inputs: Annotated[list[str], Key("local_inputs")] = []  # which every host must see
    path_variables: Annotated[dict[str, str], Key("path_variables")] = {}  # set only where their paths exist
    last_on_cluster: Annotated[str | None, Key("last_on_cluster")] = None  # a recipe's stage, if others follow it
    finish_ids: Annotated[dict[str, str | None] | None, Key("finish_ids")] = None  # of the stages, at the launch

    # What the controller wants of this driver.
    part: Annotated[Part, Key("part")] = "all"
    attempt: Annotated[int, Key("attempt")] = 0  # counts the drivers that controllers have started; 0 has no controller

    @property
    def path(self) -> UPath:
        return writable(locate(self.out))

    @property
    def cluster_name(self) -> str:
        """A name that depends on OUT alone, so that a job never gets a second cluster, whenever it is killed."""
        return f"graft-{short_hash(str(self.path))[:10]}"

    def driver(self, environment: dict[str, str], secrets: dict[str, str]) -> Driver:
        """The process that runs this job. Its arguments identify it, so a stored job must always give the same ones."""
        encoded = base64.urlsafe_b64encode(zlib.compress(json.dumps(self.to_json()).encode())).decode()
        return Driver(f"{self.cluster_name}-{self.attempt}", ["-m", DRIVER_MODULE, encoded], environment, secrets)

    @classmethod
    def decode(cls, argument: str) -> Self:
        """Reads the job from a driver's last argument."""
        try:
            return cls.model_validate(json.loads(zlib.decompress(base64.urlsafe_b64decode(argument))))
        except (ValueError, zlib.error):
            fix = "Print the script again with --dry-run, and copy all of it."
            raise InputError("The encoded job on the driver's command line is damaged.", fix) from None


class ControllerRequest(StoredModel):
    """What a controller is asked to do. It keeps this in OUT, so that another controller can take its place."""

    job: Annotated[JobRecord, Key("job")]
    parts: Annotated[list[Part], Key("parts")]
    digest: Annotated[str, Key("asked")]  # by which the same command is recognized
    cluster_settings: Annotated[Json | None, Key("cluster")] = None
    persistent_cluster: Annotated[str | None, Key("standing")] = None  # the name that `graft cluster up` gives
    hours: Annotated[dict[str, float] | None, Key("hours")] = None  # planned for its training, by each target that fits


class Outcome(StoredModel):
    """How a job, or one attempt at it, has ended."""

    state: Annotated[Literal["finished"] | FailureKind, Key("state")]
    problems: Annotated[list[tuple[str, str]], Key("problems")] = []  # each a cause and a fix
    result: Annotated[Json, Key("result")] = {}
    bad_nodes: Annotated[list[str], Key("bad_nodes")] = []  # the addresses of faulty hosts, as far as they are known

    @classmethod
    def failure(cls, kind: FailureKind, cause: str) -> Self:
        return cls(state=kind, problems=[(cause, RESUME)])

    @classmethod
    def stopped(cls) -> Self:
        return cls.failure(FailureKind.STOPPED, "The job was stopped by `graft stop`.")

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, OSError):
            error = JobError.from_os_error(error)
        kind = FailureKind.of(error)
        if isinstance(error, KeyboardInterrupt):
            return cls.failure(kind, "The job was stopped by Ctrl-C.")
        if not isinstance(error, GraftError):
            return cls.failure(kind, f"graft raised {error!r}.")
        errors = error.errors if isinstance(error, InputErrors) else [error]
        bad_nodes = list(error.addresses) if isinstance(error, BadHardware) else []
        return cls(state=kind, problems=[(each.cause, each.mend) for each in errors], bad_nodes=bad_nodes)

    @property
    def retry_key(self) -> RetryKey | None:
        """The key under `retries` that another attempt counts against. None if there must be no other attempt."""
        return self.state.retry_key if isinstance(self.state, FailureKind) else None

    @property
    def error(self) -> GraftError | None:
        if not self.problems:
            return None
        if self.state is FailureKind.STOPPED:
            return Stopped(*self.problems[0])
        if self.state is FailureKind.DEADLINE:
            return DeadlineReached(*self.problems[0])
        if self.state is FailureKind.CHECK_FAILED:
            return CheckFailed(*self.problems[0])
        if self.state is not FailureKind.REFUSED:
            return JobError(*self.problems[0])
        errors = [InputError(*problem) for problem in self.problems]
        return InputErrors(errors) if len(errors) > 1 else errors[0]

    def to_line(self) -> str:
        """One line of output, by which a process that cannot write to OUT reports to the one that started it."""
        return _OUTCOME_MARKER + json.dumps(redact_secrets(self.to_json()))

    @classmethod
    def find_in(cls, output: str) -> Self | None:
        """Finds the last line of `to_line` in a process's output. A scheduler may have put a prefix before it."""
        _, marker, rest = output.rpartition(_OUTCOME_MARKER)
        with suppress(ValueError):  # the scheduler cut the line short
            return cls.model_validate(json.loads(rest.partition("\n")[0])) if marker else None
        return None


def _from_format_1(record: Json) -> Json:
    """Format 2 adds keys and outcomes. A job that began with format 1 keeps it, so that its driver can be stopped."""
    return record | {"peer_format": 1}


class ProcessState(StoredModel):
    """What a controller or a driver writes about itself every few seconds."""

    file_name: ClassVar[str]
    record_format: ClassVar[RecordFormat]

    attempt: Annotated[int, Key("attempt")] = 0
    useful_seconds: Annotated[float, Key("useful_seconds")] = 0
    outcome: Annotated[Outcome | None, Key("outcome")] = None
    host: Annotated[str, Key("host")] = ""
    pid: Annotated[int, Key("pid")] = 0
    updated_at: Annotated[float, Key("updated")] = 0
    # The format in which the job's other process reads this record, if that is an older graft's.
    peer_format: Annotated[int | None, Field(exclude=True)] = None

    @classmethod
    def read(cls, out: UPath) -> Self | None:
        """Returns None if no such process has written to `out`. In a moved or copied folder, the process has ended."""
        state = cls.read_stored(out)
        if state and not state.outcome and not state.writes_to(out):
            cause = f"The folder was moved or copied from {state.folder} before its job had ended."
            state.outcome = Outcome.failure(FailureKind.INTERRUPTED, cause)
        return state

    @classmethod
    def read_stored(cls, out: UPath) -> Self | None:
        """Returns the state as it was written, in whichever folder that was."""
        file = out / PRIVATE / cls.file_name
        stored = cls.record_format.read(file)
        try:
            return cls.model_validate(stored) if stored else None
        except ValidationError:
            raise InputError(f"{file} is damaged.", "Delete that file, and run the same command again.") from None

    @property
    def folder(self) -> str:
        """The output folder as the process names it, or "" if the record does not say."""
        raise NotImplementedError

    def writes_to(self, out: UPath) -> bool:
        """Whether `out` is the folder in which the process wrote this, and not a copy of that."""
        if self.folder.rstrip("/") in ("", str(out).rstrip("/")):
            return True
        if is_local(out) and os.path.exists(self.folder):
            return os.path.samefile(self.folder, out.path)
        # Another machine may have the same disk at another path.
        return is_local(out) and self.host != socket.gethostname() and self.is_alive()

    def to_json(self) -> Json:
        stored = super().to_json()
        if self.outcome is None:
            del stored["outcome"]
        return {"format": self.peer_format or self.record_format.version} | stored

    def is_alive(self) -> bool:
        """Whether the process that wrote this is still working."""
        import psutil

        if self.outcome:
            return False
        if self.host != socket.gethostname():
            return time.time() - self.updated_at < SILENT_SECONDS
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.updated_at + 2
        except psutil.Error:
            return False


class ControllerState(ProcessState):
    file_name = "controller.json"
    record_format = RecordFormat("controller record", version=2, migrations={1: _from_format_1})

    request: Annotated[ControllerRequest, Key("request")]
    part: Annotated[Part, Key("part")]
    cluster_name: Annotated[str | None, Key("cluster")] = None
    waiting_for: Annotated[str | None, Key("waiting")] = None
    retries_in_a_row: Annotated[dict[RetryKey, int], Key("in_a_row")] = {}
    preemptions: Annotated[int, Key("preemptions")] = 0
    crashes: Annotated[int, Key("crashes")] = 0
    bad_hardware: Annotated[int, Key("bad_hardware")] = 0
    members: Annotated[list[str], Key("members")] = []  # the slices that this attempt's driver has
    nodes: Annotated[int | None, Key("nodes")] = None  # their hosts
    timeline: Annotated[list[tuple[float, str]], Key("timeline")] = []  # what it has waited for, over all launches

    @property
    def folder(self) -> str:
        return self.request.job.out


class DriverState(ProcessState):
    file_name = "driver.json"
    record_format = RecordFormat("driver record", version=2, migrations={1: _from_format_1})

    out: Annotated[str, Key("out")] = ""
    stage: Annotated[str | None, Key("stage")] = None
    step: Annotated[int | None, Key("step")] = None
    steps: Annotated[int | None, Key("steps")] = None
    loss: Annotated[float | None, Key("loss")] = None
    position: Annotated[Json | None, Key("position")] = None  # of the outermost progress bar, as `status` shows it
    furthest: Annotated[dict[str, float], Key("furthest")] = {}  # by stage and bar, over all attempts
    restarts: Annotated[int, Key("restarts")] = 0
    seconds: Annotated[float, Key("seconds")] = 0
    time: Annotated[dict[str, float], Key("time")] = {}  # those seconds, by the lines of the time account
    phase: Annotated[str, Key("phase")] = "setup"  # the line that is growing
    reached: Annotated[dict[str, int], Key("reached")] = {}  # the last step of each unfinished training run
    lost_steps: Annotated[int, Key("lost_steps")] = 0

    @property
    def folder(self) -> str:
        return self.out


class StateWriter:
    """Stores a process's state and log. Once started it does so every few seconds, which is also its heartbeat."""

    def __init__(self, out: UPath, state: ProcessState) -> None:
        self.out, self.state, self.log = out, state, LogWriter(out)
        self._ended, self._writing = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def started(self) -> bool:
        return self._thread is not None

    def start(self, before_each: Callable[[], None]) -> None:
        def keep_writing() -> None:
            interval = PollInterval(0.5 if is_local(self.out) else 2)  # a bucket limits how often one file may change
            while not self._ended.wait(interval.seconds):
                with suppress(GraftError, OSError):  # a job must not fail because its log cannot be written
                    before_each()
                    self.flush()

        self._thread = threading.Thread(target=keep_writing, daemon=True)
        self._thread.start()

    def flush(self) -> None:
        with self._writing:
            state = self.state
            state.host, state.pid, state.updated_at = socket.gethostname(), os.getpid(), time.time()
            # A request has its secrets in variables already, and another controller must be able to run it.
            stored = {
                key: value if key == "request" else redact_secrets(value) for key, value in state.to_json().items()
            }
            with suppress(OSError):  # the heartbeat must go on without the log
                self.log.flush()  # first, so that whoever sees the outcome has the whole log
            write_whole(self.out / PRIVATE / state.file_name, json.dumps(stored).encode())

    def end(self, outcome: Outcome, final: bool) -> None:
        """Stops the heartbeat and sets the outcome, for the next `flush`. A `final` failure also goes in the log."""
        self._ended.set()
        if self._thread:
            self._thread.join()
        if final and outcome.error:
            self.log.add(LogLine(str(outcome.error), "note" if outcome.state is FailureKind.STOPPED else "error"))
        self.state.outcome = outcome


def unfinished_controller(out: UPath) -> ControllerState | None:
    """The state of the controller that has work left in `out`, whether it is alive or not."""
    state = ControllerState.read(out)
    return state if state and not state.outcome else None


def other_job_error(out: UPath) -> InputError:
    cause = f"Another graft is writing to {out}, for a command with other settings or options."
    return InputError(cause, "Repeat that command to attach to it, or end it with `graft stop`.")


def request_stop(out: UPath) -> None:
    write_whole(out / PRIVATE / "stop", b"")


def is_stop_requested(out: UPath) -> bool:
    return is_file(out / PRIVATE / "stop")


def clear_stop_request(out: UPath) -> None:
    if is_stop_requested(out):
        with translate_storage_errors(out):
            out.fs.rm_file((out / PRIVATE / "stop").path)


def short_hash(value: object) -> str:
    """Hashes a JSON value. The names of clusters and of uploaded inputs come from it, so it must not change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())
