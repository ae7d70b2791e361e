"""`--dry-run`: a launch's checks, all that it would send, and a summary. It writes nothing, and contacts no cluster."""

from collections.abc import Callable
from dataclasses import replace

from graft.core.errors import BadHardware, InputError, Problems
from graft.core.storage import Json
from graft.launch import environment
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Shape
from graft.launch.control.capacity import Forecast, forecast
from graft.launch.control.job import Job
from graft.launch.control.job_state import other_job_error, unfinished_controller
from graft.launch.control.preflight import Preflight
from graft.launch.control.reach import Unreachable
from graft.launch.control.submit import Access, is_same_job, job_record
from graft.pipeline.events import each_warning_once
from graft.trainer.hardware import choose_platform, host_memory
from graft.trainer.topology import parse_target

HERE = "this machine"


def dry_run(
    job: Job,
    cluster: ClusterFile | None,
    target: str | None = None,
    on_refusal: Callable[[Json], None] = lambda summary: None,
) -> Json:
    """Checks a job, and returns its plan. `cluster` has what a launch would send, and `summary` what it would mean.

    Args:
        job: The job to check.
        cluster: Where it would run. Without one it is checked for `target`, or else for this machine.
        target: Hardware as `graft plan` names it.
        on_refusal: Gets the summary before the job's problems are raised.
    """
    if cluster and target:
        raise InputError("--on and --cluster both name the hardware.", "Leave out --on.")
    job = replace(job, out=str(job.path))
    preflight = Preflight(job, cluster, Unreachable.find(job, with_hub=bool(cluster or target)))
    running = unfinished_controller(job.path) if preflight.sees_out else None
    if running and not is_same_job(running.request, job, cluster.settings if cluster else None):
        raise other_job_error(job.path)
    with each_warning_once(), Problems() as problems:
        with problems.checking():
            preflight.check(contact_cluster=False)
        if not cluster:
            with problems.checking():
                _check_without_cluster(preflight, target)
        has_summary = cluster or preflight.unchecked or job.command.name not in ("merge", "search")
        summary = _summary(preflight, target, list(problems.errors.values())) if has_summary else None
        if summary and problems.errors:
            on_refusal(summary)
    plan = (preflight.plan or {}) | ({"summary": summary} if summary else {})
    return plan | {"cluster": _requests(preflight, cluster)} if cluster else plan


def _check_without_cluster(preflight: Preflight, target: str | None) -> None:
    """Checks the runs for a target, as `plan` does, or for the devices that JAX finds here, as the job does."""
    with Problems() as problems:
        if target:
            from graft.trainer.planning.step_plan import check_accelerator

            topology = parse_target(target)
            preflight.ranking = [forecast(preflight.runs, Shape(target, None), topology)]
            for name, run in preflight.runs.items():
                with problems.checking(f"stage `{name}`" if name else ""):
                    check_accelerator(run.config, topology.chip.platform, target)
        elif preflight.runs:
            preflight.ranking = _forecast_here(preflight)
        for error in (error for each in preflight.ranking for error in each.refusals):
            problems.add(error.cause, error.mend)


def _forecast_here(preflight: Preflight) -> list[Forecast]:
    from graft.commands.train import find_topology

    platforms = {choose_platform(run.config.accelerator) for run in preflight.runs.values()}
    if (preflight.job.hosts or 1) > 1:
        preflight.unchecked.append("the mesh and the memory, which the hosts of --hosts check when they start")
        return []
    try:
        # A process starts JAX once, on the accelerator if any run uses it.
        topology = find_topology("cpu" if platforms == {"cpu"} else "auto")
    except BadHardware as error:  # the job itself may be holding it
        preflight.unchecked.append(f"the mesh and the memory. {error.cause}")
        return []
    shape = Shape(f"{topology.devices} x {topology.chip.name}", 1, host_memory=host_memory())
    return [forecast(preflight.runs, shape, topology)]


def _summary(preflight: Preflight, target: str | None, refusals: list[InputError]) -> Json:
    best = preflight.ranking[0] if preflight.ranking else Forecast(Shape(None, None))
    unchecked = list(preflight.unchecked)
    if preflight.cluster and preflight.runs and not best.refusals and not best.bytes_per_chip:
        reason = "the cluster file names no accelerator that the planner knows"
        if all(run.config.accelerator == "cpu" for run in preflight.runs.values()):
            reason = "`accelerator: cpu` leaves any accelerator of the cluster unused"
        unchecked.append(f"the memory and the hours, as {reason}")
    return {
        "target": best.shape.target,
        "zone": best.shape.zone,
        "spot": best.shape.spot,
        "shapes": len(preflight.ranking),
        "hours": best.hours_left,
        "bytes_per_chip": best.bytes_per_chip,
        "available_bytes_per_chip": best.available_bytes_per_chip,
        **_data_and_storage(preflight),
        "stages": _places(preflight, target),
        "unchecked": unchecked,
        "unreachable": preflight.unreachable.reasons,
        "refused": [error.cause for error in refusals],
    }


def _data_and_storage(preflight: Preflight) -> Json:
    if not preflight.runs:
        return {"epochs": {}, "duplicates": {}, "past_old_context": {}, "output_bytes": None, "checkpoint_bytes": None}
    from graft.trainer.planning.storage import checkpoint_bytes, max_output_bytes

    runs, previews = preflight.runs, preflight.preview_data()
    longer = [name or "train" for name, run in runs.items() if run.config.sequence_length > run.old_context]
    return {
        "epochs": {name: preview.epochs for name, preview in previews.items()},
        "duplicates": {name: preview.duplicates for name, preview in previews.items()},
        "past_old_context": {name: preview.share_long for name, preview in previews.items() if name in longer},
        "output_bytes": sum(map(max_output_bytes, runs.values())),
        "checkpoint_bytes": max(map(checkpoint_bytes, runs.values())),
    }


def _places(preflight: Preflight, target: str | None) -> dict[str, str]:
    """Says where each stage that has work left would run."""
    parts, cluster = preflight.job.command.parts(preflight.plan), preflight.cluster
    if not cluster:
        return dict.fromkeys(parts, target or HERE)
    if cluster.backend.is_login_node:
        return dict.fromkeys(parts, "the cluster")
    controller = HERE if cluster.backend.controller == "local" else cluster.backend.controller
    return {name: "the cluster" if part == "cluster" else controller for name, part in parts.items()}


def _requests(preflight: Preflight, cluster: ClusterFile) -> Json:
    job, uploads = preflight.job, preflight.uploads
    last = None if cluster.backend.is_login_node else job.command.last_stage_on_cluster(preflight.plan)
    access = Access.of(preflight.inputs, cluster, last)
    record = job_record(uploads.uploaded_job if uploads else job, cluster, uploads, preflight.inputs)
    record = record.model_copy(update={"part": "cluster", "launched_at": 0.0})
    driver = record.driver(
        environment.settings() | cluster.backend.driver_variables(),
        environment.secrets(access.services) | job.secret_settings(),
    )
    return {
        "name": record.cluster_name,
        "job": record.to_json(),
        "copies": {str(each.source): str(each.copy) for each in uploads.pending()} if uploads else {},
        "secrets": sorted(driver.secrets),
        "requests": cluster.backend.describe(record.cluster_name, driver),
    }
