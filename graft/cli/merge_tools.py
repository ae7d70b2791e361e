"""`graft extract-lora` and `graft moe`."""

from collections import defaultdict
from collections.abc import Collection
from typing import Annotated

import typer

from graft.cli.common import JsonOption, OutArgument, QuietOption, Result, SetOption, count_of, print_json, print_table
from graft.cli.mergekit_flags import given_flags
from graft.core.errors import InputError
from graft.core.progress import warn

_SELECTION = "Choosing tensors"


def extract_lora(
    context: typer.Context,
    base: Annotated[str, typer.Option("--base", "--base-model", metavar="BASE", help="The model to apply it to.")],
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help="A fine-tuned or merged model.")] = None,
    out: Annotated[
        str | None, typer.Argument(metavar="OUT", help="The adapter's folder. Run the command again to resume.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option("--rank", "--max-rank", metavar="N", help="The largest rank. Default: 128.")
    ] = None,
    sv_epsilon: Annotated[
        float | None, typer.Option(metavar="X", help="Drop the singular values that are not above X.")
    ] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory limit. Default: 1GiB.")] = None,
    embed_lora: Annotated[
        bool,
        typer.Option(help="Give the embedding and head LoRAs, and do not save them whole.", rich_help_panel=_SELECTION),
    ] = False,
    save_module: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Save the modules of this name whole. Repeatable.", rich_help_panel=_SELECTION
        ),
    ] = None,
    include_regex: Annotated[
        list[str] | None,
        typer.Option(
            "--include-regex", "-i", metavar="REGEX", help="Extract only these. Repeatable.", rich_help_panel=_SELECTION
        ),
    ] = None,
    exclude_regex: Annotated[
        list[str] | None,
        typer.Option(
            "--exclude-regex", "-e", metavar="REGEX", help="Leave these out. Repeatable.", rich_help_panel=_SELECTION
        ),
    ] = None,
    skip_undecomposable: Annotated[
        bool,
        typer.Option("--skip-undecomposable", help="Leave out norms, biases and the like.", rich_help_panel=_SELECTION),
    ] = False,
    distribute_scale: Annotated[bool, typer.Option(hidden=True)] = True,
    model_option: Annotated[str | None, typer.Option("--model", hidden=True)] = None,  # how mergekit names MODEL
    out_path: Annotated[str | None, typer.Option(hidden=True)] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Turn a fine-tuned model into a LoRA adapter for its base.

    It says how much of the difference the rank keeps. The flags of mergekit-extract-lora are accepted too.

    \b
    Examples:
      graft extract-lora runs/trained/model runs/adapter --base HuggingFaceTB/SmolLM2-135M --rank 64
    """
    from graft.commands.extract_lora import ExtractLoraConfig, extract_lora
    from graft.core.config import validate

    places = [place for place in (model_option, model, out, out_path) if place is not None]
    if len(places) != 2 or (model_option and out) or (out_path and out):
        raise InputError(
            "The command needs one model and one output.", "Write: graft extract-lora MODEL OUT --base BASE"
        )
    options = {"rank": rank, "sv_epsilon": sv_epsilon, "memory": memory, "embed_lora": embed_lora}
    options |= {"distribute_scale": distribute_scale, "skip_undecomposable": skip_undecomposable}
    lists = {"save_modules": save_module, "include": include_regex, "exclude": exclude_regex}
    settings = {"model": places[0], "base": base} | _flag_settings(context, ExtractLoraConfig.model_fields)
    settings |= {key: value for key, value in (options | lists).items() if value is not None}
    result = extract_lora(validate(ExtractLoraConfig, settings, "graft extract-lora"), places[1])
    if as_json:
        print_json(result)
    else:
        _print_extraction(result, base)


def moe(
    context: typer.Context,
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A mergekit-moe YAML file.")],
    out: OutArgument,
    overrides: SetOption = None,
    quantized: Annotated[bool, typer.Option("--load-in-4bit", "--load-in-8bit", hidden=True)] = False,
    untrained: Annotated[bool, typer.Option("--i-understand-this-is-not-useful-without-training", hidden=True)] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build a mixture of experts from dense models.

    Llama and Mistral models give Mixtral, and Qwen3 gives Qwen3-MoE. The flags of mergekit-moe are accepted too.

    \b
    Examples:
      graft moe experts.yaml runs/mixture
      graft moe experts.yaml runs/mixture --set gate_mode=uniform_random
    """
    from graft.commands.moe import MoeConfig, moe
    from graft.core.config import validate
    from graft.core.sizes import format_size
    from graft.core.yaml_files import read_yaml

    if quantized:
        warn("--load-in-4bit and --load-in-8bit have no effect: graft runs the base one layer at a time.")
    settings = read_yaml(config, overrides or ()) | _flag_settings(context, MoeConfig.model_fields)
    result = moe(validate(MoeConfig, settings, config), out)
    if as_json:
        print_json(result)
        return
    print(
        f"Wrote {result['model']}: {result['model_type']} with {count_of(result['experts'], 'expert')},"
        f" {result['experts_per_token']} for each token, {format_size(result['bytes'])}."
    )


def _flag_settings(context: typer.Context, keys: Collection[str]) -> Result:
    """Returns the settings that mergekit's flags give, and warns of the flags that have no effect."""
    flags = given_flags(context)
    for warning in flags.warnings:
        warn(warning)
    for key in sorted(flags.settings.keys() - set(keys)):
        warn(f"The flag that sets `{key}` has no effect on `graft {context.info_name}`.")
    return {key: value for key, value in flags.settings.items() if key in keys}


def _print_extraction(result: Result, base: str) -> None:
    from graft.core.sizes import format_size

    by_kind = defaultdict(list)
    for matrix in result["matrices"]:
        by_kind[".".join(matrix["name"].removesuffix(".weight").split(".")[-2:])].append(matrix)
    if by_kind:
        print_table(["matrices", "count", "rank", "kept", "least kept"], (_describe(*each) for each in by_kind.items()))
        print(f"The LoRAs keep {result['kept']:.1%} of the squared difference.")
    if smaller := list(result["kept_by_rank"].items())[-4:]:
        print(f"Smaller ranks would keep: {', '.join(f'{kept:.1%} at {rank}' for rank, kept in reversed(smaller))}.")
    for key, label in (("whole", "Saved whole"), ("left_out", "Left out")):
        if names := result[key]:
            print(f"{label}: {count_of(len(names), 'tensor')}, such as {names[0]}.")
    if size := result["vocab_size"]:
        print(f"The vocabulary has changed. Before peft loads it, call base.resize_token_embeddings({size}).")
    print(f"Wrote {result['adapter']}, {format_size(result['bytes'])}. In graft, name it {base}+{result['adapter']}")


def _describe(kind: str, matrices: list[Result]) -> list[str]:
    least, most = (limit(each["rank"] for each in matrices) for limit in (min, max))
    kept = sum(each["kept"] * each["norm"] ** 2 for each in matrices) / sum(each["norm"] ** 2 for each in matrices)
    ranks = str(most) if least == most else f"{least} to {most}"
    return [kind, f"{len(matrices):,}", ranks, f"{kept:.1%}", f"{min(each['kept'] for each in matrices):.1%}"]
