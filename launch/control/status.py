"""Works out the status of a job from the files in its folder."""

from upath import UPath

from graft.core.errors import InputError
from graft.core.output import read_record, writable
from graft.core.storage import Json, Location, locate
from graft.launch.control.job_state import ControllerState, DriverState, ProcessState, is_stop_requested
from graft.launch.failures import FailureKind

ACTIVE = ("waiting", "running", "stopping")


def job_folder(location: Location) -> UPath:
    """Returns the folder, if it is the output of a job."""
    out = writable(locate(location))
    if not read_record(out) and ControllerState.read(out) is None:
        raise InputError(f"{out} is not the output of a graft job.", "Name the folder that the job writes to.")
    return out


def status(out: UPath) -> Json:
    """Returns what `graft status --json` prints."""
    controller, driver, record = ControllerState.read(out), DriverState.read(out), read_record(out)
    if controller and driver and driver.attempt == 0 and driver.updated_at > controller.updated_at:
        controller = None  # a run without a controller has come since
    state, detail = _state(out, controller, driver, record)
    figures, result = driver or DriverState(), record.get("result") or {}
    if state in ACTIVE:
        seconds: float | None = figures.seconds_until_now(controller.request.job.launched_at if controller else 0)
    else:
        seconds = driver.seconds if driver else None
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
        "useful_share": min(1, figures.useful_seconds / seconds) if seconds else None,
        "cluster": controller.cluster_name if controller else None,
        "controller": _process(controller),
        "driver": _process(driver),
    }


def _state(
    out: UPath, controller: ControllerState | None, driver: DriverState | None, record: Json
) -> tuple[str, str | None]:
    """Returns the job's state, and a sentence that explains it."""
    reporter = controller or driver
    if reporter is None:
        return "finished" if "result" in record else "unknown", None
    if outcome := reporter.outcome:
        failed = outcome.state in (FailureKind.REFUSED, FailureKind.CHECK_FAILED, FailureKind.CRASHED)
        return "failed" if failed else str(outcome.state), str(outcome.error) if outcome.error else None
    working = driver is not None and driver.is_alive() and driver.attempt == (controller.attempt if controller else 0)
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


def _process(state: ProcessState | None) -> Json | None:
    return {"host": state.host, "pid": state.pid} if state and state.is_alive() else None
