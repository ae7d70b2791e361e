"""`graft cluster`: a persistent cluster, which belongs to a cluster file and not to one job."""

import time
from functools import partial

from graft.core.errors import InputError, JobError
from graft.core.progress import note, warn
from graft.core.storage import Json
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Backend, Report, State
from graft.launch.polling import poll_until, retry_forever


def bring_up(cluster: ClusterFile) -> None:
    """Gets the file's cluster and sets it up. If that fails or is interrupted, a new cluster is released again."""
    backend, name = cluster.backend.for_launch(time.time()), cluster.persistent_name
    backend.check_deadline()
    backend.check([])
    if not backend.makes_clusters:
        note("graft has no cluster to make for this back end: a job uses what is there.")
        return
    is_new = name not in retry_forever(backend.names)
    try:
        _wait_until_running(backend, name)
    except BaseException:
        if is_new:
            retry_forever(partial(backend.down, name))
        raise


def _wait_until_running(backend: Backend, name: str) -> None:
    last_detail, replaced = "", 0

    def step() -> Report | None:
        nonlocal last_detail, replaced
        backend.check_deadline()
        report = backend.up(name)
        if report.state == State.ENDED:
            replaced += report.faulty
            if replaced > backend.retries.bad_hardware:
                cause = f"The hosts did not answer, {replaced} times in a row. {report.detail}"
                raise JobError(cause, "Try again later, or in another zone.")
            warn(f"The cluster was lost, and is requested again. {report.detail}")
            backend.drop_lost(name)
        elif report.state != State.RUNNING and report.detail != last_detail:
            note(report.detail)
            last_detail = report.detail
        return report if report.state == State.RUNNING else None

    poll_until(step, backend.poll_seconds)


def release(cluster: ClusterFile, name: str | None) -> None:
    """Releases the named cluster, or else the file's own."""
    backend = cluster.backend
    if name is not None and name not in backend.names():
        raise InputError(f"graft holds no cluster named {name}.", "`graft cluster status` lists them.")
    if not backend.makes_clusters:
        note("graft has made no cluster with this back end, and releases none. `graft stop` ends a job.")
    backend.down(name or cluster.persistent_name)


def list_clusters(cluster: ClusterFile) -> list[Json]:
    """Returns the `name`, `state` and `detail` of each cluster that graft holds with the file's settings."""
    backend = cluster.backend
    if not backend.makes_clusters:
        backend.check([])
        detail = backend.state(cluster.persistent_name).detail or "Its scheduler starts Ray for each job."
        return [{"name": cluster.settings["backend"], "state": State.RUNNING.value, "detail": detail}]
    reports = {name: backend.state(name) for name in sorted(backend.names()) or [cluster.persistent_name]}
    return [{"name": name, "state": report.state.value, "detail": report.detail} for name, report in reports.items()]
