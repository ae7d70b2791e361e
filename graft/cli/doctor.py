from collections import Counter
from typing import Annotated, Any

import typer

from graft.cli.common import JsonOption, print_json
from graft.core.errors import InputError
from graft.core.sizes import format_size


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    place: Annotated[str | None, typer.Argument(metavar="[OUT]", help="A folder or bucket to try writing to.")] = None,
    out: Annotated[str | None, typer.Option("--out", "-o", metavar="OUT", help="The same as OUT.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="FILE", help="Check the cluster in FILE too.")] = None,
    json: JsonOption = False,
) -> None:
    """Check devices, versions, disk, memory and credentials; with --cluster, its hosts and the bucket's region."""
    from graft.launch.doctor import doctor

    if None not in (place, out):
        raise InputError("OUT is given twice.", "Leave out `--out`.")
    out = place if out is None else out
    result = doctor(cluster, out)
    if json:
        print_json(result)
    else:
        for host, facts in result["hosts"].items():
            _print_host(host, facts)
        if cluster:
            unchecked = " No bucket was checked. To try one, and see that it is in the cluster's region, give OUT."
            print(f"Checked {cluster} as a launch would.{unchecked if out is None else ''}\n")
        _print_findings(result["findings"], several=len(result["hosts"]) > 1)
    raise typer.Exit(1 if result["findings"] else 0)


def _print_host(host: str, facts: dict[str, Any]) -> None:
    if not facts["installed"]:
        print(f"{host}\n  It answers. The first job will install graft there.\n")
        return
    lines = {
        "versions": [f"{name} {facts['versions'][name]}" for name in ("graft", "Python", "JAX", "Ray")],
        "devices": [f"{count} x {kind}" for kind, count in Counter(facts["devices"]).items()] or ["none that work"],
        "memory": [f"{format_size(facts['free_memory'])} free"],
        "disk": [f"{format_size(free)} free at {folder}" for folder, free in facts["free_disk"].items()],
        "logins": [f"{service}: {place or 'none'}" for service, place in facts["credentials"].items()],
        "writes to": [facts["writable"]] if facts["writable"] else [],
    }
    print(host, *(f"  {label:11}{', '.join(parts)}" for label, parts in lines.items() if parts), "", sep="\n")


def _print_findings(findings: list[dict[str, Any]], several: bool) -> None:
    print(f"{len(findings) or 'No'} finding{'' if len(findings) == 1 else 's'}.")
    for finding in findings:
        where = f"On {finding['host']}: " if several and finding["host"] else ""
        print(f"- {where}{finding['cause']}\n  fix: {finding['mend']}")
