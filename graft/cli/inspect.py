"""`graft inspect`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from graft.cli.common import JsonOption, print_json
from graft.core.sizes import format_size

PAIRS_SHOWN = 10


def register(app: typer.Typer) -> None:
    @app.command("inspect")
    def command(
        models: Annotated[
            list[str], typer.Argument(metavar="MODEL...", help="Models, folders of shards or checkpoints.")
        ],
        quick: Annotated[bool, typer.Option("--quick", help="Read no values.")] = False,
        as_json: JsonOption = False,
    ) -> None:
        """Say what a model is and what is wrong with it; for several, whether they can be merged."""
        from graft.commands.inspect import InspectConfig, inspect

        result = inspect(InspectConfig(models=models, quick=quick))
        if as_json:
            print_json(result)
        else:
            print("\n".join(_lines(result, quick)))
        if result["findings"]:
            raise typer.Exit(1)


def _lines(result: dict[str, Any], quick: bool) -> Iterator[str]:
    for facts in result["models"]:
        yield facts["model"]
        yield from (f"  {label:<13} {text}" for label, text in _facts(facts))
    if "mergeable" in result:
        yield f"\nThey {'can' if result['mergeable'] else 'cannot'} be merged as they are."
        pairs = sorted(
            (p for p in result.get("distances", ()) if p["distance"] is not None), key=lambda p: -p["distance"]
        )
        for pair in pairs[:PAIRS_SHOWN]:
            yield f"  distance {pair['distance']:<8.3g} {' and '.join(pair['models'])}"
        if len(pairs) > PAIRS_SHOWN:
            yield f"  and {len(pairs) - PAIRS_SHOWN:,} closer pairs, which --json lists"
    count = len(result["findings"])
    yield f"\n{count or 'No'} finding{'s' * (count != 1)}." + " Values were not read." * quick
    for finding in result["findings"]:
        where = f"{finding['model']}: " * (len(result["models"]) > 1 and finding["kind"] != "merge")
        yield f"- {where}{finding['cause']}\n  fix: {finding['mend']}"


def _facts(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "tensors" not in facts:
        return
    values = sum(facts["dtypes"].values()) or 1
    yield "architecture", facts["architecture"] or "unknown"
    yield "parameters", f"{facts['parameters']:,} in {facts['tensors']:,} tensors, {format_size(facts['bytes'])}"
    yield "dtypes", ", ".join(f"{dtype} {100 * count / values:.3g}%" for dtype, count in facts["dtypes"].items())
    if sizes := facts["shards"].values():
        yield "shards", f"{len(sizes)}, the largest {format_size(max(sizes))}"
    if vocabulary := [f"{count:,} {what}" for what, count in facts["vocabulary"].items() if count]:
        yield "vocabulary", ", ".join(vocabulary)
    if training := facts.get("training"):
        yield (
            "training",
            f"step {training['step']:,}, {format_size(training['optimizer_bytes'])} of {training['optimizer']} state",
        )
