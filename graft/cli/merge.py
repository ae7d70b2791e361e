"""`graft merge`."""

import atexit
import gc
from typing import Annotated, Any

import typer

from graft.cli.common import (
    CliCommand,
    ClusterOption,
    DetachOption,
    HostsOption,
    JsonOption,
    Result,
    SetOption,
    count_of,
    print_table,
)
from graft.cli.dry_run import check_job
from graft.cli.jobs import start_job
from graft.cli.mergekit_flags import given_flags, hidden_options
from graft.core.errors import InputError
from graft.core.progress import warn


class WithMergekitFlags(CliCommand):
    """Also accepts the flags of mergekit-yaml."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += hidden_options()


def merge(
    context: typer.Context,
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A mergekit YAML file.")],
    out: Annotated[
        str | None, typer.Argument(metavar="OUT", help="The output folder. Run the command again to resume.")
    ] = None,
    out_path: Annotated[str | None, typer.Option(hidden=True)] = None,  # how mergekit-multi names OUT
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory limit per host. Default: 1GiB.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and estimate, but read no weights.")] = False,
    allow_token_clash: Annotated[
        bool, typer.Option("--allow-token-clash", help="Merge embeddings even where one id means different tokens.")
    ] = False,
    check: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Score the result on a text or a task. Exit with 1 if it is bad. Repeatable."
        ),
    ] = None,
    intermediate_dir: Annotated[
        str | None, typer.Option(metavar="DIR", help="The folder for the named merges, if CONFIG has several.")
    ] = None,
    overrides: SetOption = None,
    hosts: HostsOption = None,
    cluster: ClusterOption = None,
    detach: DetachOption = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Merge models as a mergekit YAML file describes.

    The flags of mergekit-yaml are accepted too. `graft init slerp` writes a config to start from.

    \b
    Examples:
      graft merge slerp.yaml runs/merged --dry-run
      graft merge slerp.yaml runs/merged --set parameters.t=0.3 --check held-out.txt
    """
    # Imports create many long-lived objects. Collecting them, on the way and at exit, takes half a second.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)
    from graft.launch.control.job import Job
    from graft.merge.config_files import read_merges
    from graft.pipeline.commands import MergeCommand
    from graft.pipeline.verdicts import require_passed_check

    if out is None:
        out = out_path
    elif out_path is not None:
        raise InputError("OUT is given twice.", "Leave out `--out-path`.")
    if out is None:
        context.fail("Missing argument 'OUT'.")
    flags = given_flags(context)
    for warning in flags.warnings:
        warn(warning)
    options = {"memory": memory, "allow_token_clash": allow_token_clash, "check": check}
    settings = flags.settings | {key: value for key, value in options.items() if value}
    merges = read_merges(config, overrides or (), settings, out)
    job = Job(MergeCommand(tuple(merges), intermediate_dir), out, hosts=hosts)
    if dry_run:
        check_job(job, cluster, as_json, _print_estimates)
    elif result := start_job(job, cluster, detach, as_json, (lambda result: None) if quiet else _print_results):
        for each in _each_merge(result):
            require_passed_check(each)


def _each_merge(result: Result) -> list[Result]:
    """Returns the results of the named merges, then that of the final one, if the file has one."""
    named = list(result.get("merges", {}).values())
    return [*named, result] if "method" in result else named


def _print_estimates(plan: Result) -> None:
    from graft.core.sizes import format_size

    for estimate in _each_merge(plan):
        if estimate["tokenizers"]:
            header = ["tokenizer of", "tokens", "stop tokens", "chat template"]
            print_table(header, map(_describe_tokenizer, estimate["tokenizers"]))
        if estimate["bytes_to_read"] == estimate["input_bytes"]:
            how = "each byte once"
        else:
            how = "once per pass for tensors that do not fit in the page cache or scratch space"
        free = "" if estimate["free_bytes"] is None else f", of {format_size(estimate['free_bytes'])} free"
        print(f"Method: {estimate['method']}, in at most {count_of(estimate['passes'], 'pass', 'passes')}")
        print(
            f"Reads:  {format_size(estimate['bytes_to_read'])} from {count_of(len(estimate['inputs']), 'model')}, {how}"
        )
        print(f"Writes: {estimate['tensors']:,} tensors, {format_size(estimate['output_bytes'])}{free}")
        print(f"Memory: at most about {format_size(estimate['memory_bytes'])}")
    print("The checks passed. Nothing was written.")


def _describe_tokenizer(group: Result) -> list[str]:
    first, *others = group["models"]
    return [
        f"{first} and {len(others)} more" if others else first,
        f"{group['tokens']:,}",
        " ".join(group["stops"]),
        f"#{group['chat_template']}" if group["chat_template"] else "none",
    ]


def _print_results(results: Result) -> None:
    for result in _each_merge(results):
        for skipped in result["skipped"]:
            print(f"Left out: {skipped['tensor']} of {skipped['model']}, which holds {skipped['problem']}.")
        if len(result["distances"]) > 2:
            rows = [(each["model"], f"{each['distance']:.3g}") for each in result["distances"][:3]]
            print_table(["farthest from the rest", "distance"], rows)
        if check := result.get("check"):
            _print_check(check)
        print(f"Wrote {result['model']}")


def _print_check(check: Result) -> None:
    rows = []
    for kind, key, form in (("text", "bits_per_byte", ".3f"), ("tasks", "accuracy", ".1%")):
        for name, scores in check[kind].items():
            figures = (f"{scores[each]:{form}}" for each in (key, f"first_input_{key}"))
            rows.append([f"{name}, {key.replace('_', ' ')}", *figures])
    print_table(["check", "the result", check["first_input"]], rows)
