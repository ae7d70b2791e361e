"""The command line's side of a job: it checks, starts, follows and stops one."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError
from graft.core.lease import hold
from graft.core.output import PRIVATE
from graft.core.process import command_started_at
from graft.core.progress import Message, emit, note, warn
from graft.core.storage import Json, is_folder, is_local
from graft.launch import environment
from graft.launch.clusters import ClusterFile
from graft.launch.control.controller import start_controller
from graft.launch.control.driver import run_locally
from graft.launch.control.host_inputs import record_local_inputs
from graft.launch.control.inputs import Inputs, inputs_folder
from graft.launch.control.job import Job
from graft.launch.control.job_state import (
    ControllerRequest,
    ControllerState,
    DriverState,
    JobRecord,
    Outcome,
    other_job_error,
    request_stop,
    unfinished_controller,
)
from graft.launch.control.log import LogLine, LogReader
from graft.launch.control.preflight import Preflight, check_host_count
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import ACTIVE, status
from graft.launch.control.storage_cost import check_storage_cost
from graft.launch.policy import Policy
from graft.launch.polling import PollInterval
from graft.pipeline.events import each_warning_once


@dataclass(frozen=True)
class Access:
    """What a controller needs besides its stored request, and is never stored."""

    services: list[str] = field(default_factory=list)  # whose credentials its drivers on the cluster get
    secret_settings: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, inputs: Inputs, cluster: ClusterFile | None, last_on_cluster: str | None) -> "Access":
        if cluster is None:
            return cls([], inputs.job.secret_settings())
        own = environment.secrets(inputs.services)  # an export after the cluster is released needs the Hub's token
        return cls(
            inputs.services_until(last_on_cluster), own | inputs.job.secret_settings() | cluster.without_secrets()[1]
        )


def run_here(job: Job) -> Json:
    """Runs a job that ends with this process, and returns its result."""
    if job.hosts or job.command.name == "run":
        _require_fork("`--hosts`" if job.hosts else "`graft run`")
    if unfinished_controller(job.path):
        raise other_job_error(job.path)
    check_host_count(job, None)
    check_storage_cost(job)
    if is_folder(inputs_folder(job.path)):  # it began on a cluster, with copies
        uploads = Inputs(job)
        if uploads.pending():
            uploads.job_before_upload.command.dry_run(job.out)
        with hold(job.path / PRIVATE):
            uploads.upload()
        job = uploads.uploaded_job
    return StatusReporter(job.path).run(partial(run_locally, job))


def launch(job: Job, cluster: ClusterFile | None, wait: bool) -> Json | None:
    """Starts a job under a controller, or attaches to it. Returns its result, or None if it was left running."""
    _require_fork("`--cluster`" if cluster else "`--detach`")
    job = replace(job, out=str(job.path))
    cluster_settings = cluster.settings if cluster else None
    log = LogReader(job.path).skip_to_end()
    if running := unfinished_controller(job.path):
        if not is_same_job(running.request, job, cluster_settings):
            raise other_job_error(job.path)
        note(f"Attaching to the job in {job.path}. `graft logs` shows its output so far.")
        return _follow(job.path, log, Access.of(Inputs(job), cluster, running.request.job.last_on_cluster))

    digest = job.digest(cluster_settings)
    with each_warning_once() as warned:
        preflight = Preflight(job, cluster)
        preflight.check(contact_cluster=True)
        preflight.preview_data(only_longer_context=True)
        inputs, uploads, plan = preflight.inputs, preflight.uploads, preflight.plan or {}
        with hold(job.path / PRIVATE):  # which refuses if a job without a controller is running
            if uploads:
                job, checked_sources = uploads.uploaded_job, bool(uploads.pending())
                uploads.upload()
                if checked_sources:
                    plan = job.command.dry_run(job.out)
            command, parts = job.command.divide(job.out, plan)
            if cluster and cluster.backend.is_login_node and parts:
                command, parts = command.undivided(), ["cluster"]
            if cluster and not uploads and "cluster" in parts:
                record_local_inputs(job)
    if cluster and "cluster" not in parts:
        note("No work is left that needs the cluster.")
    request = ControllerRequest(
        job=job_record(replace(job, command=command), cluster, uploads, inputs),
        parts=(parts or ["after"]) if cluster else ["all"],
        digest=digest,
        cluster_settings=cluster.without_secrets()[0] if cluster else None,
        persistent_cluster=cluster.persistent_name if cluster else None,
        hours=preflight.hours,
    )
    access = Access.of(inputs, cluster, request.job.last_on_cluster)
    start_controller(request, access.services, access.secret_settings)
    return _follow(job.path, log, access, warned) if wait or not parts else None


def stop(out: UPath) -> bool:
    """Stops a job, and returns once it has saved and its cluster is released. Returns False if nothing was running."""
    if not unfinished_controller(out) and not _is_running(out):
        return False
    log = LogReader(out).skip_to_end()
    request_stop(out)
    note("Asked the job to save and stop.")
    _show(_lines_while(log, partial(_is_running, out)))
    return True


def log_lines(out: UPath, follow: bool) -> Iterator[LogLine]:
    """Yields a job's log, over all its attempts. With `follow`, it goes on until the job ends."""
    log = LogReader(out)
    return _lines_while(log, lambda: status(out)["state"] in ACTIVE) if follow else iter(log.new_lines())


def _require_fork(what: str) -> None:
    if not hasattr(os, "fork"):
        fix = "Run graft under WSL. A merge on this machine alone, and the checkpoint tools, work without it."
        raise InputError(f"{what} starts processes in a way that Windows does not support.", fix)


def is_same_job(request: ControllerRequest, job: Job, cluster_settings: Json | None) -> bool:
    if request.digest == job.digest(cluster_settings):
        return True
    # A stored digest may come from the settings as they were spelled, so the stored job is hashed again.
    try:
        stored = Job.from_record(request.job).digest(request.cluster_settings)
    except InputError:  # it has settings that this command lacks, or that this graft refuses
        return False
    return any(stored == each.digest(cluster_settings) for each in (job, Inputs(job).uploaded_job))


def job_record(job: Job, cluster: ClusterFile | None, uploads: Inputs | None, inputs: Inputs) -> JobRecord:
    """Returns the stored form of the job, with what its driver must know about the cluster."""
    if cluster is None:
        return job.to_record(launched_at=command_started_at())
    return job.to_record(
        launched_at=command_started_at(),
        policy=cluster.backend.model_dump(include=set(Policy.model_fields)),
        nodes=cluster.backend.host_count(),
        local_inputs=[] if uploads else inputs.local_paths,
        path_variables=environment.path_variables(inputs.services),
    )


def _is_running(out: UPath) -> bool:
    if _keep_controller_running(out, Access([] if is_local(out) else [out.protocol])):
        return True
    driver = DriverState.read(out)
    return driver is not None and driver.is_alive()


def _follow(out: UPath, log: LogReader, access: Access, warned: Collection[str] = ()) -> Json:
    """Shows the log of a job under a controller, and returns its result or raises its error."""
    try:
        _show(_lines_while(log, lambda: _keep_controller_running(out, access)), warned)
    except KeyboardInterrupt:
        note("The job goes on. The same command attaches again, and `graft stop` ends it.")
        raise
    controller = ControllerState.read(out)
    if controller is None or controller.outcome is None:
        raise JobError(f"The job's record in {out} has gone, or a new job has begun there.", "See `graft status`.")
    if error := controller.outcome.error:
        raise error
    return controller.outcome.result


def _lines_while(log: LogReader, is_running: Callable[[], bool]) -> Iterator[LogLine]:
    interval = PollInterval()
    while True:
        with suppress(JobError):  # a bucket that is unreachable for a while
            was_running = is_running()  # first, so that no line is missed
            yield from log.new_lines()
            if not was_running:
                return
        interval.wait()


def _show(lines: Iterator[LogLine], warned: Collection[str] = ()) -> None:
    """Shows the lines, except for the one that says how the job ended, which the command prints itself."""
    for line in lines:
        if line.kind != "error" and line.text not in (*warned, str(Outcome.stopped().error)):
            emit(Message(line.text, line.kind == "warning"))


def _keep_controller_running(out: UPath, access: Access) -> bool:
    """Returns whether a controller has work left. If it has died, this starts another, which adopts the job."""
    state = unfinished_controller(out)
    if state and not state.is_alive():
        try:
            start_controller(state.request, access.services, access.secret_settings)
        except GraftError as error:  # its machine may be gone, and a cluster must not be left without a controller
            warn(f"{error.cause}\nStarting a controller on this machine.")
            start_controller(state.request, access.services, access.secret_settings, here=True)
    return state is not None
