"""What the commands share: options, the layout of `--help`, and printing."""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperOption

from graft.core import progress

Result = dict[str, Any]  # what `--json` prints

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a Hub id or a bucket URL.")]
OutArgument = Annotated[str, typer.Argument(metavar="OUT", help="The output folder. Run the command again to resume.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Hide notes and progress bars, but not warnings.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. Join nested keys with dots. Repeatable."),
]
HostsOption = Annotated[int | None, typer.Option("--hosts", min=1, metavar="N", help="Run on N hosts, through Ray.")]
ClusterOption = Annotated[str | None, typer.Option("--cluster", metavar="FILE", help="Run on the cluster in FILE.")]
DetachOption = Annotated[bool, typer.Option("--detach", help="Start the job, and leave it running in the background.")]


class CliCommand(TyperCommand):
    """Applies `--quiet` to any command that declares it, and writes help with no Python type names."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuses an option that is given twice and does not repeat, since the parser would keep only the last."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for param, count in Counter(given).items():
            if count > 1 and isinstance(param, TyperOption) and not (param.multiple or param.count):
                ctx.fail(f"{max(param.opts, key=len)} is given {count} times, and can be given only once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with progress.quiet(ctx.params.get("quiet", False)):
            return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(param.metavar) for param in self.params if isinstance(param, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for param in self.get_params(ctx):
            if isinstance(param, TyperArgument):
                sections["Arguments"].append((str(param.metavar), param.help or ""))
            elif isinstance(param, TyperOption) and not param.hidden:
                names = " ".join(filter(None, [", ".join(sorted(param.opts, key=len)), param.metavar]))
                required = " Required." if param.required else ""
                sections.setdefault(param.rich_help_panel or "Options", []).append((names, f"{param.help}{required}"))
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries)


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    """Returns a count with its noun, such as "1 file" or "1,200 files"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def print_json(result: Result) -> None:
    print(json.dumps(result))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(title, justify="right" if i else "left", overflow="fold") for i, title in enumerate(header)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 10_000  # in a file or a pipe, each row stays on one line
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)
