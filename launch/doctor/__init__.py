"""`graft doctor`: whether this machine, an output and a cluster are fit for a job."""

import json

from graft.core.errors import GraftError, InputErrors, Interrupted, Problems
from graft.core.progress import note
from graft.core.storage import Json, is_bucket, locate
from graft.launch.clusters import ClusterFile
from graft.launch.clusters.backend import Backend
from graft.launch.doctor.machine import examine, findings_of
from graft.launch.regions import KeptFiles
from graft.launch.ssh.facts import check_versions

HERE = "this machine"


def doctor(cluster: str | None = None, out: str | None = None, bench: bool = False) -> Json:
    """Examines this machine, and any output and cluster. Returns `hosts` and `findings`.

    With neither a cluster nor a bucket, it contacts nothing. Only `bench` starts a cluster or installs anything.
    It adds `bench` with the figures, `report` with their text, and `report_file`.
    """
    cluster_file = ClusterFile.read(cluster) if cluster else None
    backend = cluster_file.backend if cluster_file else None
    places = [locate(out)] if out is not None else []
    hosts, problems = {HERE: examine(*places)}, Problems()
    for place in places:
        if kept := KeptFiles.of(place):
            kept.warn()
    if backend:
        with findings_of(problems):
            backend.check(places)
        with findings_of(problems):
            hosts |= _cluster_hosts(backend, [str(place) for place in places if is_bucket(place)], problems)
    measured = _bench(cluster_file, out, hosts[HERE]["versions"], problems) if bench else {}
    found = [{"host": host, **finding} for host, info in hosts.items() for finding in info.pop("findings", [])]
    found += [{"host": None, "cause": error.cause, "mend": error.mend} for error in problems.errors.values()]
    return {"hosts": hosts, "findings": found} | measured


def _bench(cluster: ClusterFile | None, out: str | None, versions: Json, problems: Problems) -> Json:
    from graft.launch.doctor import bench

    if problems.errors:
        note("The benchmark was left out, because a launch would be refused.")
        return {}
    settings = cluster.settings if cluster else {}
    try:
        figures = bench.run_bench(cluster, out)
    except Interrupted:
        raise
    except GraftError as error:
        for each in error.errors if isinstance(error, InputErrors) else [error]:
            problems.add(each.cause, each.mend)
        figures = {"error": bench.without_cluster_names(bench.without_private_text(error.cause), settings)}
    else:
        for failure in bench.failures(figures):
            problems.add(failure, "Please paste the report into a bug report.")
    report = bench.format_report(figures, versions, settings.get("backend"), locate(out or ".").protocol or "a disk")
    return {"bench": figures, "report": report, "report_file": str(bench.write_report(report))}


def _cluster_hosts(backend: Backend, buckets: list[str], problems: Problems) -> dict[str, Json]:
    """Examines the cluster's hosts. Each tries the bucket with its own credentials."""
    hosts: dict[str, Json] = {}
    for name in backend.names() or ["graft-doctor"]:  # a list of hosts is there with no cluster on it too
        versions = {}
        for host, answer in backend.ask_hosts(name, ["-m", "graft.launch.doctor.machine", *buckets]).items():
            if isinstance(answer, GraftError):
                problems.add(answer.cause, answer.mend)
            elif answer.strip():
                hosts[host] = json.loads(answer.splitlines()[-1])
                versions[host] = hosts[host]["versions"]
            else:
                hosts[host] = {"installed": False}
        if versions:
            with problems.checking():
                check_versions(versions)
    return hosts
