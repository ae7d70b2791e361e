"""Starts a job: in this process, or under a controller, which the command then only follows."""

import os
from dataclasses import replace
from functools import partial

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.lease import hold
from graft.core.output import PRIVATE, Output
from graft.core.progress import note, warn
from graft.core.storage import Json, is_bucket, is_folder
from graft.launch.clusters import ClusterFile
from graft.launch.control import variables
from graft.launch.control.follow import follow
from graft.launch.control.inputs import Inputs, inputs_folder
from graft.launch.control.job import Job, digest
from graft.launch.control.journal import is_unfinished, other_job, read_facts
from graft.launch.control.log import LogReader
from graft.launch.control.recording import Recording
from graft.launch.control.request import Request
from graft.launch.control.work import perform, work_of
from graft.launch.regions import warn_of_kept_files
from graft.launch.supervision.policy import Policy
from graft.pipeline.recipes.events import each_warning_once


def run_here(job: Job) -> Json:
    """The job ends with this process."""
    if job.hosts or job.command == "run":
        _require_fork("`--hosts`" if job.hosts else "`graft run`")
    if is_unfinished(read_facts(job.path, "controller")):
        raise other_job(job.path)
    if is_folder(inputs_folder(job.path)):  # it began on a cluster, and goes on with the copies made for that
        with hold(job.path / PRIVATE):
            (inputs := Inputs(job)).carry()
        job = inputs.carried_job
    return Recording(job).run(partial(perform, job))


def launch(job: Job, cluster: ClusterFile | None, wait: bool) -> Json | None:
    """The job's result, or None if it was left running. If it is running already, this attaches to it."""
    _require_fork("`--cluster`" if cluster else "`--detach`")
    asked = digest([job.command, job.settings, job.options, job.hosts, cluster and cluster.settings])
    log = LogReader(job.path).skip_to_end()
    if is_unfinished(facts := read_facts(job.path, "controller")):
        if facts["request"]["asked"] != asked:
            raise other_job(job.path)
        note(f"Attaching to the job in {job.path}. `graft logs` shows what it has said so far.")
        return follow(job.path, log)

    with each_warning_once() as warned:
        job, inputs = _placed(job, cluster)
        plan = _check(job, inputs, cluster)
        with hold(job.path / PRIVATE):  # which refuses if a job with no controller is at work
            if inputs and inputs.to_carry():
                inputs.carry()
                plan = work_of(inputs.carried_job).check()
    job, parts = work_of(inputs.carried_job if inputs else job).divide(plan)
    if cluster is None:
        Request(job, ["all"], asked).start_controller()
    else:
        if "cluster" not in parts:
            note("No work is left that needs the cluster.")
        Request(job, parts or ["after"], asked, cluster.settings, cluster.standing).start_controller()
    return follow(job.path, log, warned) if wait or not parts else None


def rehearse(job: Job, cluster: ClusterFile | None) -> Json:
    """Checks the job, and says what a launch would send. Writes nothing, and does not contact the cluster."""
    job, inputs = _placed(job, cluster)
    with each_warning_once():
        plan = _check(job, inputs, None)
    if cluster is None:
        return plan
    with (refusals := Problems()).checking():  # only warnings, since the scripts may be run in some other way
        cluster.backend.check_places(_places(job, inputs))
    for error in refusals.errors.values():
        warn(f"A launch would be refused: {error}")
    job = replace(inputs.carried_job if inputs else job, part="cluster", launched=0)
    driver = job.driver(variables.settings(), variables.secrets())
    copies = {str(each.source): str(each.copy) for each in inputs.to_carry()} if inputs else {}
    described = {"name": job.name, "job": job.as_json(), "copies": copies, "secrets": sorted(driver.secrets)}
    return plan | {"cluster": described | {"requests": cluster.backend.describe(job.name, driver)}}


def _require_fork(what: str) -> None:
    if not hasattr(os, "fork"):
        mend = "Run graft under WSL. A merge on this machine alone, and the checkpoint tools, need no such thing."
        raise InputError(f"{what} starts processes in a way that Windows lacks.", mend)


def _placed(job: Job, cluster: ClusterFile | None) -> tuple[Job, Inputs | None]:
    """The job as its cluster needs it, and its inputs if they are to be carried."""
    job = replace(Job(**job.as_json()), out=str(job.path))  # as other processes will read it
    carry = is_folder(inputs_folder(job.path))
    if cluster is None:
        return job, Inputs(job) if carry else None
    backend = cluster.backend
    if (nodes := backend.host_count()) and (job.hosts or 0) > nodes:
        raise InputError(f"--hosts is {job.hosts}, and the cluster has {nodes}.", "Lower it, or leave it out.")
    if os.environ.get("JAX_PLATFORMS") == "cpu" and job.command != "merge":
        warn("JAX_PLATFORMS=cpu follows the job to the cluster, whose accelerators will then be idle.")
    policy = backend.model_dump(include=set(Policy.model_fields))
    job = replace(job, policy=policy, nodes=nodes, path_variables=variables.path_variables())
    if carry or (is_bucket(job.path) if backend.carry_inputs is None else backend.carry_inputs):
        return job, Inputs(job)
    return replace(job, local_inputs=Inputs(job).paths), None


def _places(job: Job, inputs: Inputs | None) -> list[UPath]:
    return [job.path, *(inputs or Inputs(job)).remote]


def _check(job: Job, inputs: Inputs | None, cluster: ClusterFile | None) -> Json:
    if job.command != "merge":
        warn_of_kept_files(job.path)
    with Problems() as problems:
        if cluster:
            with problems.checking():
                cluster.backend.check(_places(job, inputs))
        if not inputs or not inputs.to_carry():
            return work_of(inputs.carried_job if inputs else job).check()
        # Until the copies are made, the originals are checked, and not against the settings in OUT.
        with problems.checking():
            Output(job.path, job.command, {}, safe=[""], adopts=["checkpoints"]).check()
        plan = work_of(replace(job, out=str(inputs.folder / "unused"))).check()
        return plan | {"folder": str(job.path)} if "folder" in plan else plan
