"""`graft cluster` and `graft doctor`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from graft.cli.common import CliCommand, JsonOption, QuietOption, Result, count_of, print_json, print_table
from graft.core.errors import InputError

if TYPE_CHECKING:
    from graft.launch.clusters import ClusterFile

FileArgument = Annotated[str, typer.Argument(metavar="FILE", help="A cluster file.")]

_GROUP_HELP = """Start, release or list clusters that several jobs can share.

\b
Example:
  graft cluster up tpu.yaml
"""


def build_group() -> typer.Typer:
    """Returns `graft cluster` with its subcommands."""
    group = typer.Typer(help=_GROUP_HELP, no_args_is_help=True)
    for command in (up, down, status):
        group.command(cls=CliCommand)(command)
    return group


def up(file: FileArgument, quiet: QuietOption = False, as_json: JsonOption = False) -> None:
    """Start a cluster and set it up.

    Jobs with `--cluster FILE` then use it, and leave it running.

    \b
    Example:
      graft cluster up tpu.yaml
    """
    from graft.launch.clusters import ClusterFile
    from graft.launch.clusters.persistent import bring_up

    cluster = ClusterFile.read(file)
    bring_up(cluster)
    _print_clusters(cluster, as_json)


def down(
    file: FileArgument,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Release this one, from `graft cluster status`.")
    ] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Release the cluster that `graft cluster up` started.

    \b
    Example:
      graft cluster down tpu.yaml
    """
    from graft.launch.clusters import ClusterFile
    from graft.launch.clusters.persistent import release

    cluster = ClusterFile.read(file)
    release(cluster, name)
    _print_clusters(cluster, as_json)


def status(file: FileArgument, as_json: JsonOption = False) -> None:
    """List graft's clusters, including those that jobs started.

    \b
    Example:
      graft cluster status tpu.yaml
    """
    from graft.launch.clusters import ClusterFile

    _print_clusters(ClusterFile.read(file), as_json)


def _print_clusters(cluster: "ClusterFile", as_json: bool) -> None:
    from graft.launch.clusters.persistent import list_clusters

    clusters = list_clusters(cluster)
    if as_json:
        print_json({"clusters": clusters})
    else:
        print_table(["cluster", "state", "detail"], [list(each.values()) for each in clusters])


def doctor(
    out: Annotated[str | None, typer.Argument(metavar="[OUT]", help="A folder or bucket to test writing to.")] = None,
    out_option: Annotated[str | None, typer.Option("--out", "-o", metavar="OUT", help="The same as OUT.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also check this cluster's hosts, and the region of OUT.")
    ] = None,
    bench: Annotated[
        bool,
        typer.Option(
            "--bench",
            help="Also test the kernels and measure speeds, in up to five minutes, and write a report. "
            "With --cluster, this starts the cluster.",
        ),
    ] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check devices, versions, disk, memory and credentials.

    Exits with 1 if it finds a problem.

    \b
    Examples:
      graft doctor
      graft doctor gs://my-bucket/korean --cluster tpu.yaml
      graft doctor --bench
    """
    from graft.launch.doctor import doctor

    if out is None:
        out = out_option
    elif out_option is not None:
        raise InputError("OUT is given twice.", "Leave out `--out`.")
    result = doctor(cluster, out, bench)
    if as_json:
        print_json(result)
    else:
        for host, facts in result["hosts"].items():
            _print_host(host, facts)
        if cluster:
            unchecked = " No bucket was checked. To check its access and its region, give OUT."
            print(f"Checked {cluster} as a launch would.{unchecked if out is None else ''}\n")
        if "report" in result:
            print(f"{result['report']}\nPaste this report into a bug report. It is also in {result['report_file']}.\n")
        _print_findings(result["findings"], several_hosts=len(result["hosts"]) > 1)
    raise typer.Exit(1 if result["findings"] else 0)


def _print_host(host: str, facts: Result) -> None:
    from graft.core.sizes import format_size

    if not facts["installed"]:
        print(f"{host}\n  It is reachable. The first job will install graft there.\n")
        return
    devices: Counter[str] = Counter(facts["devices"])
    lines = {
        "versions": [f"{name} {facts['versions'][name]}" for name in ("graft", "Python", "JAX", "Ray")],
        "devices": [f"{count} x {kind}" for kind, count in devices.items()] or ["none that work"],
        "memory": [f"{format_size(facts['free_memory'])} free"],
        "disk": [f"{format_size(free)} free at {folder}" for folder, free in facts["free_disk"].items()],
        "logins": [f"{service}: {place or 'none'}" for service, place in facts["credentials"].items()],
        "writes to": [facts["writable"]] if facts["writable"] else [],
    }
    print(host, *(f"  {label:11}{', '.join(parts)}" for label, parts in lines.items() if parts), "", sep="\n")


def _print_findings(findings: list[Result], several_hosts: bool) -> None:
    print(f"{count_of(len(findings), 'finding')}." if findings else "No findings.")
    for finding in findings:
        where = f"On {finding['host']}: " if several_hosts and finding["host"] else ""
        print(f"- {where}{finding['cause']}\n  fix: {finding['mend']}")
