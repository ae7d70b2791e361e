"""Works out the status of a job from the files in its folder."""

from statistics import median

from upath import UPath

from graft.core.errors import InputError, JobError
from graft.core.output import read_record, refuse_unfinished_move, writable
from graft.core.storage import Json, Location, is_file, list_names, locate
from graft.launch.control.job_state import ControllerState, DriverState, Outcome, ProcessState, is_stop_requested
from graft.launch.control.tracker import time_so_far
from graft.launch.failures import RESUME, FailureKind
from graft.launch.polling import poll_until

ACTIVE = ("waiting", "running", "stopping")
_SCORES, _SPEED_STEPS = ("bits_per_byte/", "accuracy/"), 20
_FAILED = (FailureKind.REFUSED, FailureKind.CHECK_FAILED, FailureKind.BAD_HARDWARE, FailureKind.CRASHED)


def job_folder(location: Location) -> UPath:
    """Returns the folder, if it is the output of a job."""
    out = writable(locate(location))
    refuse_unfinished_move(out)
    if not read_record(out) and ControllerState.read(out) is None:
        raise InputError(f"{out} is not the output of a graft job.", "Name the folder that the job writes to.")
    return out


def status(out: UPath) -> Json:
    """Returns what `graft status --json` prints."""
    (controller, driver), record = _processes(out), read_record(out)
    state, detail = _state(out, controller, driver, record)
    figures, result = driver or DriverState(), record.get("result") or {}
    time = None
    if driver or controller:
        time = time_so_far(driver, controller, state in ACTIVE, state in ACTIVE and _is_working(controller, driver))
    seconds = sum(time.values()) if time else None
    return {
        "folder": str(out),
        "command": controller.request.job.command if controller else record["command"],
        "state": state,
        "detail": detail,
        "stage": figures.stage,
        "step": result.get("steps") if figures.step is None else figures.step,
        "steps": result.get("steps") if figures.steps is None else figures.steps,
        "loss": result.get("loss", figures.loss),
        "position": figures.position,
        "eta_seconds": figures.position["eta_seconds"] if figures.position and state == "running" else None,
        "restarts": figures.restarts,
        "preemptions": controller.preemptions if controller else 0,
        "seconds": seconds,
        "time": time,
        "lost_steps": figures.lost_steps,
        "useful_share": min(1, figures.useful_seconds / seconds) if seconds else None,
        "cluster": controller.cluster_name if controller else None,
        "controller": _process(controller),
        "driver": _process(driver),
    }


def latest_metrics(out: UPath) -> Json:
    """Returns the speed and the newest held-out scores of the training run that a job is at, or was at last."""
    from graft.trainer.metrics import read_metrics

    is_recipe = read_record(out).get("command") == "run"
    folders = [out / name for name in list_names(out) if "." not in name] if is_recipe else [out]
    folders += [folder / "arms" / arm for folder in folders for arm in list_names(folder / "arms")]
    runs = [lines for folder in folders if is_file(folder / "metrics.jsonl") and (lines := read_metrics(folder))]
    lines = max(runs, key=lambda each: each[-1].get("time", 0), default=[])
    speeds = [line["tokens_per_second"] for line in lines[-_SPEED_STEPS:] if line.get("tokens_per_second")]
    scored = next((line for line in reversed(lines) if any(key.startswith(_SCORES) for key in line)), None)
    scores = scored and {key: value for key, value in scored.items() if key == "step" or key.startswith(_SCORES)}
    return {"tokens_per_second": median(speeds) if speeds else None, "scores": scores}


def wait_for_outcome(out: UPath) -> Outcome:
    """Waits until the job has ended, and returns how."""

    def ended() -> Json | None:
        job = status(job_folder(out))  # which may be deleted meanwhile
        return None if job["state"] in ACTIVE else job

    job = poll_until(ended, retry_on=(OSError, JobError))  # a bucket may be unreachable for a while
    controller, driver = _processes(out)
    if (reporter := controller or driver) and reporter.outcome:
        return reporter.outcome
    if job["state"] == "finished":
        return Outcome(state="finished", result=read_record(out)["result"])
    return Outcome(
        state=FailureKind.CRASHED, problems=[(f"The job in {out} is not finished.", job["detail"] or RESUME)]
    )


def _processes(out: UPath) -> tuple[ControllerState | None, DriverState | None]:
    controller, driver = ControllerState.read(out), DriverState.read(out)
    if controller and driver and driver.attempt == 0 and driver.updated_at > controller.updated_at:
        return None, driver  # a run without a controller has come since
    return controller, driver


def _state(
    out: UPath, controller: ControllerState | None, driver: DriverState | None, record: Json
) -> tuple[str, str | None]:
    """Returns the job's state, and a sentence that explains it."""
    reporter = controller or driver
    if reporter is None:
        return "finished" if "result" in record else "unknown", None
    if outcome := reporter.outcome:
        state = "failed" if outcome.state in _FAILED else str(outcome.state)
        return state, str(outcome.error) if outcome.error else None
    working = _is_working(controller, driver)
    if controller and not controller.is_alive():
        detail = "Its controller has died, and may have left a cluster up. Run the same command again, or `graft stop`."
        return "running" if working else "abandoned", detail
    if not controller and not working:
        return "abandoned", "Its process has exited without storing a result. Run the same command to resume."
    if is_stop_requested(out):
        return "stopping", None
    if controller and not working:
        return "waiting", controller.waiting_for
    return "running", None


def _is_working(controller: ControllerState | None, driver: DriverState | None) -> bool:
    return driver is not None and driver.is_alive() and driver.attempt == (controller.attempt if controller else 0)


def _process(state: ProcessState | None) -> Json | None:
    return {"host": state.host, "pid": state.pid} if state and state.is_alive() else None
