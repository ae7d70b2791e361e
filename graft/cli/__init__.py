"""The `graft` command: arguments and printing. Each command imports its code only when it runs, so `--help` is fast."""

import io
import sys
from typing import Annotated

import typer

from graft import __version__
from graft.core.errors import GraftError, JobError, describe
from graft.core.process import own_process, survive_lost_terminal

_HELP = """Teach an open language model a new language, and merge models.

\b
Examples:
  graft run quickstart
  graft merge --help
"""


def build_app() -> typer.Typer:
    """Returns the app with all of its commands."""
    from graft.cli import (
        checkpoints,
        clusters,
        evaluation,
        expand,
        jobs,
        merge,
        merge_tools,
        recipes,
        report,
        search,
        steering,
        training,
    )
    from graft.cli.common import CliCommand

    app = typer.Typer(
        help=_HELP,
        callback=_top_level_options,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.command("run", cls=CliCommand)(recipes.run)
    app.command("init", cls=CliCommand)(recipes.init)
    app.command("expand", cls=expand.WithMultiValueOptions)(expand.expand)
    app.command("train", cls=CliCommand)(training.train)
    app.command("branch", cls=CliCommand)(steering.branch)
    app.command("average", cls=CliCommand)(steering.average)
    app.command("merge", cls=merge.WithMergekitFlags)(merge.merge)
    app.command("search", cls=CliCommand)(search.search)
    app.command("moe", cls=merge.WithMergekitFlags)(merge_tools.moe)
    app.command("extract-lora", cls=merge.WithMergekitFlags)(merge_tools.extract_lora)
    app.command("export", cls=CliCommand)(checkpoints.export)
    app.command("eval", cls=CliCommand)(evaluation.evaluate)
    app.command("chat", cls=CliCommand)(evaluation.chat)
    app.command("plan", cls=CliCommand)(training.plan)
    app.command("inspect", cls=CliCommand)(checkpoints.inspect)
    app.command("reshard", cls=CliCommand)(checkpoints.reshard)
    app.command("heal", cls=CliCommand)(checkpoints.heal)
    app.command("status", cls=CliCommand)(jobs.status)
    app.command("report", cls=CliCommand)(report.report)
    app.command("logs", cls=CliCommand)(jobs.logs)
    app.command("wait", cls=CliCommand)(jobs.wait)
    app.command("stop", cls=CliCommand)(jobs.stop)
    app.command("move", cls=CliCommand)(jobs.move)
    app.command("doctor", cls=CliCommand)(clusters.doctor)
    app.add_typer(clusters.build_group(), name="cluster")
    return app


def _print_version(requested: bool) -> None:
    if requested:
        print(f"graft {__version__}")
        raise typer.Exit


def _top_level_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declares the options that come before a command's name."""


def main() -> None:
    """Runs the command in `sys.argv`, and exits with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a code page, which lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    survive_lost_terminal()
    try:
        try:
            with own_process():
                build_app()(prog_name="graft")
        except OSError as error:
            raise JobError.from_os_error(error) from None
        except MemoryError:
            raise JobError("The machine is out of memory.", "Free some, or lower the settings that use it.") from None
    except GraftError as error:
        print(describe(error), file=sys.stderr)
        sys.exit(error.exit_code)
