"""`graft merge`."""

import atexit
import gc
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from graft.cli.common import (
    ClusterOption,
    DetachOption,
    HostsOption,
    JsonOption,
    OutArgument,
    SetOption,
    print_table,
)
from graft.cli.jobs import rehearse_job, start_job
from graft.cli.mergekit_flags import mergekit_settings
from graft.core import progress
from graft.core.sizes import format_size


class _WithMergekitFlags(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        others, ctx.meta["settings"] = mergekit_settings(args)
        return super().parse_args(ctx, others)


def register(app: typer.Typer) -> None:
    @app.command("merge", cls=_WithMergekitFlags, epilog="The flags of mergekit-yaml are accepted too.")
    def command(
        context: typer.Context,
        config: Annotated[str, typer.Argument(metavar="CONFIG", help="A mergekit YAML file.")],
        out: OutArgument,
        memory: Annotated[str | None, typer.Option(metavar="SIZE", help="For each host. 1GiB by default.")] = None,
        dry: Annotated[bool, typer.Option("--dry-run", help="Check and estimate, but read no weights.")] = False,
        allow_token_clash: Annotated[
            bool, typer.Option("--allow-token-clash", help="Merge rows whose ids mean different tokens.")
        ] = False,
        check: Annotated[str | None, typer.Option(metavar="FILE", help="Score the result on this text.")] = None,
        intermediate_dir: Annotated[
            str | None, typer.Option(metavar="DIR", help="Where the named merges of a file of several go.")
        ] = None,
        overrides: SetOption = None,
        hosts: HostsOption = None,
        cluster: ClusterOption = None,
        detach: DetachOption = False,
        quiet: Annotated[bool, typer.Option(help="Print only warnings and errors.", show_default=False)] = False,
        as_json: JsonOption = False,
    ) -> None:
        """Merge models by a mergekit YAML file, and write a model folder."""
        # Importing numba makes a great many lasting objects. Sweeping them, then and at exit, takes half a second.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        from graft.launch.control.job import Job
        from graft.merge.config_files import read_merges

        if quiet:
            progress.listen(_show_warnings)
        given = {"memory": memory, "allow_token_clash": allow_token_clash, "check": check}
        options = context.meta["settings"] | {key: value for key, value in given.items() if value}
        merges = read_merges(config, overrides or (), options, out)
        stages = {str(i): {"merge": each.model_dump(mode="json", exclude_unset=True)} for i, each in enumerate(merges)}
        job = Job("merge", stages, out, {"intermediates": intermediate_dir}, hosts)
        if dry:
            rehearse_job(job, cluster, as_json, _print_estimates)
        else:
            start_job(job, cluster, detach, as_json, (lambda result: None) if quiet else _print_results)


def _each_merge(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [*result.get("merges", {}).values(), *[result] * ("method" in result)]


def _print_estimates(plan: dict[str, Any]) -> None:
    for each in _each_merge(plan):
        _print_estimate(each)
    print("The checks passed. Nothing was written.")


def _print_results(result: dict[str, Any]) -> None:
    for each in _each_merge(result):
        _print_result(each)


def _show_warnings(event: progress.Event) -> None:
    if isinstance(event, progress.Message) and event.warning:
        print(f"warning: {event.text}", file=sys.stderr)


def _print_estimate(facts: dict[str, Any]) -> None:
    rows = [
        (
            group["models"][0] + f" and {len(group['models']) - 1} more" * (len(group["models"]) > 1),
            f"{group['tokens']:,}",
            " ".join(group["stops"]),
            f"#{group['chat_template']}" if group["chat_template"] else "none",
        )
        for group in facts["tokenizers"]
    ]
    if rows:
        print_table(["tokenizer of", "tokens", "stops at", "chat template"], rows)
    once = facts["bytes_to_read"] == facts["input_bytes"]
    how = "each byte once" if once else "once a pass where a tensor's copies exceed the page cache or scratch space"
    free = "" if facts["free_bytes"] is None else f", of {format_size(facts['free_bytes'])} free"
    print(f"Method: {facts['method']}, in at most {facts['passes']} pass{'es' * (facts['passes'] > 1)}")
    print(f"Reads:  {format_size(facts['bytes_to_read'])} from {len(facts['inputs'])} models, {how}")
    print(f"Writes: {facts['tensors']:,} tensors, {format_size(facts['output_bytes'])}{free}")
    print(f"Memory: at most about {format_size(facts['memory_bytes'])}")


def _print_result(result: dict[str, Any]) -> None:
    for each in result["skipped"]:
        print(f"Left out: {each['tensor']} of {each['model']}, which holds {each['problem']}.")
    if len(result["distances"]) > 2:
        rows = [(each["model"], f"{each['distance']:.3g}") for each in result["distances"][:3]]
        print_table(["farthest from the rest", "distance"], rows)
    if check := result.get("check"):
        rows = [("the result", check["bits_per_byte"]), (check["first_input"], check["first_input_bits_per_byte"])]
        print_table(["model", "bits per byte"], [(name, f"{bits:.3f}") for name, bits in rows])
    print(f"Wrote {result['model']}")
