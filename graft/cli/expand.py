"""`graft expand`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from graft.cli.common import (
    CliCommand,
    JsonOption,
    ModelArgument,
    OutArgument,
    QuietOption,
    Result,
    print_json,
    print_table,
)
from graft.core.errors import InputError

_MULTI_VALUE_OPTIONS = ("--corpus", "--weights", "--replay")
_NOT_CONFIG_KEYS = ("out", "weights", "quiet", "as_json")


class WithMultiValueOptions(CliCommand):
    """Reads `--corpus a b` as `--corpus a --corpus b`, so that a shell's glob works."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten: list[str] = []
        option = ""
        for argument in args:
            if argument.startswith("-"):
                option = argument.partition("=")[0]
            elif option in _MULTI_VALUE_OPTIONS and rewritten[-1] != option:
                rewritten.append(option)
            rewritten.append(argument)
        return super().parse_args(ctx, rewritten)


def _section(title: str) -> Callable[[str, str], Any]:
    """Returns a function that declares an option, such as "--add N", in that section of the help."""

    def option(usage: str, text: str) -> Any:
        name, _, metavar = usage.partition(" ")
        return typer.Option(name, metavar=metavar or None, help=text, rich_help_panel=title)

    return option


_learn = _section("Learning tokens")
_edit = _section("Other changes to the vocabulary")
_embed = _section("Initializing the new embeddings")


def expand(
    context: typer.Context,
    model: ModelArgument,
    out: OutArgument,
    corpus: Annotated[list[str] | None, _learn("--corpus FILE...", "Text to learn from: files or globs.")] = None,
    add: Annotated[str | None, _learn("--add N|auto", "How many tokens to learn.")] = None,
    training_tokens: Annotated[
        float | None, _learn("--training-tokens N", "For --add auto: how many tokens of this text you will train on.")
    ] = None,
    method: Annotated[str | None, _learn("--method NAME", "bpe or sentencepiece. Default: bpe.")] = None,
    keep: Annotated[str | None, _learn("--keep REGEX", "Learn only tokens that contain a match.")] = None,
    script: Annotated[list[str] | None, _learn("--script NAME", "Learn only this Unicode script. Repeatable.")] = None,
    weights: Annotated[list[float] | None, _learn("--weights W...", "Each corpus's share of the text.")] = None,
    sample: Annotated[float | None, _learn("--sample FRACTION", "Read only this share of the corpus.")] = None,
    seed: Annotated[int | None, _learn("--seed N", "The random seed of the sample. Default: 0.")] = None,
    valid: Annotated[str | None, _learn("--valid FILE", "Held-out text to check and measure the result on.")] = None,
    text_field: Annotated[str | None, _learn("--text-field NAME", "The key or column. Default: text.")] = None,
    words: Annotated[str | None, _edit("--words FILE", "Add each line of FILE as a token.")] = None,
    special: Annotated[list[str] | None, _edit("--special TOKEN", "Add a special token. Repeatable.")] = None,
    prune: Annotated[bool, _edit("--prune", "Drop the old tokens that the corpus does not use. Ids change.")] = False,
    replay: Annotated[list[str] | None, _edit("--replay FILE...", "More text whose tokens --prune keeps.")] = None,
    transplant: Annotated[bool, _edit("--transplant", "Replace the tokenizer with that of --donor.")] = False,
    init: Annotated[str | None, _embed("--init NAME", "calibrated (the default), distill, focus, mean or omp.")] = None,
    init_tokens: Annotated[int | None, _embed("--init-tokens N", "Tokens of text for calibrated or distill.")] = None,
    donor: Annotated[str | None, _embed("--donor MODEL", "A model that already has the new tokens.")] = None,
    untie: Annotated[bool, _embed("--untie", "Untie the output head from the input embeddings.")] = False,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Add tokens to a model, and initialize their embeddings.

    \b
    Examples:
      graft expand HuggingFaceTB/SmolLM2-135M runs/expanded --corpus ko.txt --add 4000
      graft expand models/base runs/expanded --corpus data/*.jsonl --add auto --script Hangul
    """
    from graft.commands.expand import ExpandConfig, expand
    from graft.core.config import validate

    settings = {
        key: value for key, value in context.params.items() if value is not None and key not in _NOT_CONFIG_KEYS
    }
    if weights:
        settings["corpus"] = _weighted(corpus or [], weights)
    result = expand(validate(ExpandConfig, settings, "graft expand"), out)
    if as_json:
        print_json(result)
    else:
        _print_result(result)


def _weighted(corpus: list[str], weights: list[float]) -> list[dict[str, str | float]]:
    if len(corpus) != len(weights):
        cause = f"--corpus has {len(corpus)} values and --weights has {len(weights)}."
        raise InputError(cause, "Give one weight for each. Put a glob in quotes, so that it counts as one corpus.")
    return [{"path": path, "weight": weight} for path, weight in zip(corpus, weights, strict=True)]


def _print_result(result: Result) -> None:
    from graft.tokenizer.statistics import TEXTS, curve_table

    if result["curve"]:
        header, rows = curve_table(result["curve"])
        marks = ("> " if point["chosen"] else "  " for point in result["curve"])
        print_table(header, [(mark + row[0], *row[1:]) for row, mark in zip(rows, marks, strict=True)])
    if result["rule"]:
        print(result["rule"])
    first = "" if result["first_new_id"] is None else f" from id {result['first_new_id']}"
    pruned = f" and dropped {result['pruned']}" if result["pruned"] else ""
    print(f"Added {result['added']} tokens{first}{pruned}; vocab_size is {result['vocab_size']}.")
    for text, rate in result["tokens_per_kilobyte"].items():
        print(f"Tokens per kilobyte of the {TEXTS[text]}: {rate['before']:.0f} before, {rate['after']:.0f} after.")
    print(f"Wrote {result['model']}. The new embeddings were initialized by `{result['init']}`.")
