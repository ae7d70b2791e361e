"""`graft cluster`: a persistent cluster, which belongs to a cluster file and not to one job."""

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.core.storage import Json
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Report, State
from graft.launch.polling import poll_until


def bring_up(cluster: ClusterFile) -> None:
    """Gets the file's cluster and sets it up. Returns once it is running."""
    backend, name, last_detail = cluster.backend, cluster.persistent_name, ""

    def step() -> Report | None:
        nonlocal last_detail
        report = backend.up(name)
        if report.state == State.ENDED:
            warn(f"The cluster was lost, and is requested again. {report.detail}")
            backend.drop_lost(name)
        elif report.state != State.RUNNING and report.detail != last_detail:
            note(report.detail)
            last_detail = report.detail
        return report if report.state == State.RUNNING else None

    backend.check([])
    if backend.makes_clusters:
        poll_until(step, backend.poll_seconds)
    else:
        note("graft has no cluster to make for this back end: a job uses what is there.")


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
