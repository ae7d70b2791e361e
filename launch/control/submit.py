"""The command line's side of a job: it checks, starts, follows and stops one."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from upath import UPath

from graft.core.errors import GraftError, InputError, JobError, Problems
from graft.core.hosts import usable_cores
from graft.core.lease import hold
from graft.core.output import PRIVATE
from graft.core.progress import Message, emit, note, warn
from graft.core.storage import Json, is_bucket, is_folder, is_local
from graft.launch import environment
from graft.launch.clusters import ClusterFile
from graft.launch.control.capacity import check_fits_here, check_fits_target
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
from graft.launch.control.reporter import StatusReporter
from graft.launch.control.status import ACTIVE, status
from graft.launch.control.storage_cost import check_storage_cost
from graft.launch.policy import Policy
from graft.launch.polling import PollInterval
from graft.pipeline.events import each_warning_once

MAX_LOCAL_HOSTS = 64  # or one for each core, if that is more


@dataclass(frozen=True)
class Access:
    """What a controller needs besides its stored request, and is never stored."""

    services: list[str] = field(default_factory=list)
    secret_settings: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, job: Job, cluster: ClusterFile | None) -> "Access":
        if cluster is None:
            return cls([], job.secret_settings())
        return cls(Inputs(job).services, job.secret_settings() | cluster.without_secrets()[1])


def run_here(job: Job) -> Json:
    """Runs a job that ends with this process, and returns its result."""
    if job.hosts or job.command.name == "run":
        _require_fork("`--hosts`" if job.hosts else "`graft run`")
    if unfinished_controller(job.path):
        raise other_job_error(job.path)
    _check_host_count(job, None)
    check_storage_cost(job)
    if uploads := _uploads(job, None):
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
    cluster_settings, access = cluster.settings if cluster else None, Access.of(job, cluster)
    log = LogReader(job.path).skip_to_end()
    if running := unfinished_controller(job.path):
        if not _is_same_job(running.request, job, cluster_settings):
            raise other_job_error(job.path)
        note(f"Attaching to the job in {job.path}. `graft logs` shows its output so far.")
        return _follow(job.path, log, access)

    digest = job.digest(cluster_settings)
    with each_warning_once() as warned:
        uploads = _uploads(job, cluster)
        plan = _check(job, uploads, cluster, contact_cluster=True)
        with hold(job.path / PRIVATE):  # which refuses if a job without a controller is running
            if uploads:
                job, checked_sources = uploads.uploaded_job, bool(uploads.pending())
                uploads.upload()
                if checked_sources:
                    plan = job.command.dry_run(job.out)
            command, parts = job.command.divide(job.out, plan)
            if cluster and not uploads and "cluster" in parts:
                record_local_inputs(job)
    if cluster and "cluster" not in parts:
        note("No work is left that needs the cluster.")
    request = ControllerRequest(
        job=_record(replace(job, command=command), cluster, uploads, access),
        parts=(parts or ["after"]) if cluster else ["all"],
        digest=digest,
        cluster_settings=cluster.without_secrets()[0] if cluster else None,
        persistent_cluster=cluster.persistent_name if cluster else None,
    )
    start_controller(request, access.services, access.secret_settings)
    return _follow(job.path, log, access, warned) if wait or not parts else None


def dry_run(job: Job, cluster: ClusterFile | None) -> Json:
    """Checks a job, and returns its plan with all that a launch would send. Writes nothing, and contacts no cluster."""
    job = replace(job, out=str(job.path))
    running = unfinished_controller(job.path)
    if running and not _is_same_job(running.request, job, cluster.settings if cluster else None):
        raise other_job_error(job.path)
    with each_warning_once():
        uploads = _uploads(job, cluster)
        plan = _check(job, uploads, cluster, contact_cluster=False)
        if cluster is None:
            check_fits_here(uploads.job_before_upload if uploads else job)
            return plan
    access = Access.of(job, cluster)
    record = _record(uploads.uploaded_job if uploads else job, cluster, uploads, access)
    record = record.model_copy(update={"part": "cluster", "launched_at": 0.0})
    driver = record.driver(
        environment.settings() | cluster.backend.driver_variables(),
        environment.secrets(access.services) | job.secret_settings(),
    )
    described = {
        "name": record.cluster_name,
        "job": record.to_json(),
        "copies": {str(each.source): str(each.copy) for each in uploads.pending()} if uploads else {},
        "secrets": sorted(driver.secrets),
        "requests": cluster.backend.describe(record.cluster_name, driver),
    }
    return plan | {"cluster": described}


def stop(out: UPath) -> bool:
    """Stops a job, and returns once it has saved and its cluster is released. Returns False if nothing was running."""

    def is_running() -> bool:
        if _keep_controller_running(out, access):
            return True
        driver = DriverState.read(out)
        return driver is not None and driver.is_alive()

    access = Access([] if is_local(out) else [out.protocol])
    if not unfinished_controller(out) and not is_running():
        return False
    log = LogReader(out).skip_to_end()
    request_stop(out)
    note("Asked the job to save and stop.")
    _show(_lines_while(log, is_running))
    return True


def log_lines(out: UPath, follow: bool) -> Iterator[LogLine]:
    """Yields a job's log, over all its attempts. With `follow`, it goes on until the job ends."""
    log = LogReader(out)
    return _lines_while(log, lambda: status(out)["state"] in ACTIVE) if follow else iter(log.new_lines())


def _require_fork(what: str) -> None:
    if not hasattr(os, "fork"):
        fix = "Run graft under WSL. A merge on this machine alone, and the checkpoint tools, work without it."
        raise InputError(f"{what} starts processes in a way that Windows does not support.", fix)


def _is_same_job(request: ControllerRequest, job: Job, cluster_settings: Json | None) -> bool:
    if request.digest == job.digest(cluster_settings):
        return True
    # A stored digest may come from the settings as they were spelled, so the stored job is hashed again.
    try:
        stored = Job.from_record(request.job).digest(request.cluster_settings)
    except InputError:  # it has settings that this command lacks, or that this graft refuses
        return False
    return any(stored == each.digest(cluster_settings) for each in (job, Inputs(job).uploaded_job))


def _uploads(job: Job, cluster: ClusterFile | None) -> Inputs | None:
    """Returns the job's inputs if it reads copies of them. A job that began with copies always goes on with them."""
    wanted = False
    if cluster:
        wanted = is_bucket(job.path) if cluster.backend.carry_inputs is None else cluster.backend.carry_inputs
    return Inputs(job) if wanted or is_folder(inputs_folder(job.path)) else None


def _record(job: Job, cluster: ClusterFile | None, uploads: Inputs | None, access: Access) -> JobRecord:
    """Returns the stored form of the job, with what its driver must know about the cluster."""
    if cluster is None:
        return job.to_record()
    return job.to_record(
        policy=cluster.backend.model_dump(include=set(Policy.model_fields)),
        nodes=cluster.backend.host_count(),
        local_inputs=[] if uploads else Inputs(job).local_paths,
        path_variables=environment.path_variables(access.services),
    )


def _check(job: Job, uploads: Inputs | None, cluster: ClusterFile | None, contact_cluster: bool) -> Json:
    """Checks the job, its folder and its cluster together, and returns its plan.

    Sources are checked before they are uploaded, so that a changed one is refused before it replaces its copy.
    """
    with Problems() as problems:
        with problems.checking():
            _check_host_count(job, cluster)
        if cluster:
            with problems.checking():
                check = cluster.backend.check if contact_cluster else cluster.backend.check_places
                check([job.path, *(uploads or Inputs(job)).used_in_place])
            if target := cluster.backend.target():
                with problems.checking():
                    check_fits_target(job, target)
        with problems.checking():
            check_storage_cost(job)
        return (uploads.job_before_upload if uploads else job).command.dry_run(job.out)


def _check_host_count(job: Job, cluster: ClusterFile | None) -> None:
    most = cluster.backend.host_count() if cluster else max(MAX_LOCAL_HOSTS, usable_cores())
    if most and job.hosts and job.hosts > most:
        limit = f"the cluster has {most}" if cluster else f"this machine can run at most {most}"
        raise InputError(f"--hosts is {job.hosts}, and {limit}.", "Lower it, or leave it out.")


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
