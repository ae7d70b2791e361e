"""The commands that check or convert a model's files: `export`, `inspect`, `reshard` and `heal`."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated

import typer

from graft.cli.common import JsonOption, ModelArgument, QuietOption, Result, count_of, print_json

MAX_PAIRS_SHOWN = 10
MAX_CHANGES_SHOWN = 20  # for each tensor

SourceArgument = Annotated[
    str, typer.Argument(metavar="SRC", help="A model, a diffusion pipeline, a folder of shards or a checkpoint.")
]
FileOrFolderArgument = Annotated[
    str, typer.Argument(metavar="OUT", help="A folder, or one file if the name ends in .safetensors.")
]


def export(
    source: SourceArgument,
    out: Annotated[
        str, typer.Argument(metavar="OUT", help="A folder, a .gguf or .safetensors file, or hf://org/name.")
    ],
    format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="FORMAT",
            help="hf for transformers, gguf for llama.cpp, or single-file for Flux and Wan in Forge and ComfyUI.",
        ),
    ],
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="bf16, f16, f32, or for GGUF q8_0. Default: the source's.")
    ] = None,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Include a checkpoint's optimizer state, to continue training from.")
    ] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Convert a model for transformers, llama.cpp or ComfyUI.

    \b
    Examples:
      graft export runs/trained/model korean.gguf --format gguf --dtype q8_0
      graft export runs/trained/model hf://my-org/korean --format hf
    """
    from graft.commands.export import ExportConfig, export
    from graft.core.config import validate
    from graft.core.sizes import format_size

    settings = {"model": source, "format": format, "dtype": dtype, "optimizer": optimizer}
    result = export(validate(ExportConfig, settings, "graft export"), out)
    if as_json:
        print_json(result)
        return
    print(f"Wrote {result['model']}: {result['format']}, {result['dtype']}, {format_size(result['bytes'])}.")
    if result["format"] != "hf" and not result["model"].endswith(result["files"][0]):
        print(*(f"  {name}" for name in result["files"]), sep="\n")
    if result["hub"] not in (None, result["model"]):
        print(f"It is also at {result['hub']}.")
    for line in result["advice"]:
        print(line)


def inspect(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Models, folders of shards or checkpoints.")],
    quick: Annotated[bool, typer.Option("--quick", help="Read only headers and configs, and no weights.")] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Describe a model, and check it for damage.

    Given several models, it also says whether they can be merged. Exits with 1 if it finds a problem.

    \b
    Examples:
      graft inspect HuggingFaceTB/SmolLM2-135M
      graft inspect models/first models/second --quick
    """
    from graft.commands.inspect import InspectConfig, inspect
    from graft.core.config import validate

    result = inspect(validate(InspectConfig, {"models": models, "quick": quick}, "graft inspect"))
    if as_json:
        print_json(result)
    else:
        for model in result["models"]:
            print(model["model"], *(f"  {label:<13} {text}" for label, text in _describe(model)), sep="\n")
        if "mergeable" in result:
            _print_comparison(result)
        _print_findings(result, quick)
    if result["findings"]:
        raise typer.Exit(1)


def _describe(model: Result) -> Iterator[tuple[str, str]]:
    from graft.core.sizes import format_size

    if "tensors" not in model:
        return
    total = sum(model["dtypes"].values()) or 1
    yield "architecture", model["architecture"] or "unknown"
    yield "parameters", f"{model['parameters']:,} in {model['tensors']:,} tensors, {format_size(model['bytes'])}"
    yield "dtypes", ", ".join(f"{dtype} {100 * count / total:.3g}%" for dtype, count in model["dtypes"].items())
    if model["shards"]:
        yield "shards", f"{len(model['shards'])}, the largest {format_size(max(model['shards'].values()))}"
    if any(model["vocabulary"].values()):
        yield "vocabulary", ", ".join(f"{count:,} {what}" for what, count in model["vocabulary"].items() if count)
    if training := model.get("training"):
        state = f"{format_size(training['optimizer_bytes'])} of {training['optimizer']} state"
        yield "training", f"step {training['step']:,}, {state}"


def _print_comparison(result: Result) -> None:
    print(f"\nThey {'can' if result['mergeable'] else 'cannot'} be merged as they are.")
    pairs = [pair for pair in result.get("distances", ()) if pair["distance"] is not None]
    pairs.sort(key=lambda pair: pair["distance"], reverse=True)
    for pair in pairs[:MAX_PAIRS_SHOWN]:
        print(f"  distance {pair['distance']:<8.3g} {' and '.join(pair['models'])}")
    if len(pairs) > MAX_PAIRS_SHOWN:
        print(f"  and {len(pairs) - MAX_PAIRS_SHOWN:,} closer pairs, which --json lists")


def _print_findings(result: Result, quick: bool) -> None:
    findings = result["findings"]
    count = count_of(len(findings), "finding") if findings else "No findings"
    print(f"\n{count}. Values were not read." if quick else f"\n{count}.")
    for finding in findings:
        where = f"{finding['model']}: " if len(result["models"]) > 1 and finding["kind"] != "merge" else ""
        print(f"- {where}{finding['cause']}\n  fix: {finding['mend']}")


def reshard(
    source: SourceArgument,
    out: FileOrFolderArgument,
    shards: Annotated[int | None, typer.Option(min=1, metavar="N", help="Write N shards of about equal size.")] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Write shards of at most SIZE. Default: 5GB.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help="Cast the weights to bf16, f16 or f32.")] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Join, split or cast a model's shards, without loading it.

    \b
    Examples:
      graft reshard models/first joined.safetensors
      graft reshard models/first models/small-shards --max-shard-size 2GB --dtype bf16
    """
    from graft.commands.reshard import ReshardConfig, reshard
    from graft.core.config import validate
    from graft.core.sizes import format_size

    settings = {"model": source, "shards": shards, "max_shard_size": max_shard_size, "dtype": dtype}
    result = reshard(validate(ReshardConfig, settings, "graft reshard"), out)
    if as_json:
        print_json(result)
    elif "checkpoint" in result:
        print(f"Wrote {result['checkpoint']}: step {result['step']}, {format_size(result['bytes'])}.")
    else:
        files = count_of(len(result["shards"]), "file")
        print(f"Wrote {result['model']}: {result['tensors']:,} tensors, {format_size(result['bytes'])} in {files}.")


def heal(
    model: ModelArgument,
    out: FileOrFolderArgument,
    reference: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A related, undamaged model to take values and special tokens from."),
    ] = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a model, replacing NaN, infinite and extreme values.

    It lists each change. Exits with 1 if there is damage that it cannot repair.

    \b
    Example:
      graft heal models/damaged models/healed --reference models/base
    """
    from graft.commands.heal import HealConfig, heal
    from graft.core.config import validate

    result = heal(validate(HealConfig, {"model": model, "reference": reference}, "graft heal"), out)
    if as_json:
        print_json(result)
    else:
        _print_changes(result, model)
    if result.get("unhealed"):
        raise typer.Exit(1)


def _print_changes(result: Result, model: str) -> None:
    by_tensor = itertools.groupby(result["changes"], lambda change: (change["model"], change["tensor"]))
    for healed, (_, changes) in zip(result["healed"], by_tensor, strict=True):
        in_pipeline = healed["model"] != model
        tensor = f"{healed['model']}: {healed['tensor']}" if in_pipeline else healed["tensor"]
        for change in itertools.islice(changes, MAX_CHANGES_SHOWN):
            print(f"{tensor}{change['index']}: {float(change['old']):g} -> {change['new']:g} ({change['source']})")
        if healed["replaced"] > MAX_CHANGES_SHOWN:
            print(f"{tensor}: and {healed['replaced'] - MAX_CHANGES_SHOWN:,} more")
    for edit in result["restored"]:
        old, new = (json.dumps(edit[key], ensure_ascii=False) for key in ("old", "new"))
        print(f"{edit['file']}: {edit['key']} {old} -> {new}")
    count = sum(healed["replaced"] for healed in result["healed"])
    print(f"Wrote {result['model']}: {count_of(count, 'bad value')} replaced.")
    for finding in result.get("unhealed", ()):
        print(f"Not healed: {finding['cause']}\n  fix: {finding['mend']}")
