"""`graft eval` and `graft chat`."""

import re
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from graft.cli.common import JsonOption, QuietOption, Result, SetOption, print_json, print_table
from graft.core.errors import InputError, describe
from graft.core.progress import note

if TYPE_CHECKING:
    from graft.commands.chat import Chat

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TITLES = {"text": "text", "tasks": "task", "lm_eval": "lm-eval task"}
_MODEL_HELP = "A folder, a checkpoint, a Hub id, a bucket URL or BASE+ADAPTER."


def evaluate(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help=f"{_MODEL_HELP} Later ones are compared with the first.")
    ],
    text: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Held-out text, to score in bits per byte. Repeatable.")
    ] = None,
    task: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="JSONL items with context, choices and answer. Repeatable.")
    ] = None,
    lm_eval: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A task of lm-evaluation-harness, or its YAML file. Repeatable."),
    ] = None,
    num_fewshot: Annotated[int | None, typer.Option(metavar="N", help="Put N solved items before each item.")] = None,
    chat_template: Annotated[
        bool, typer.Option("--chat-template", help="Put each item to the model as a user's message.")
    ] = False,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Score only the first N items of each task.")] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Generate an answer to this prompt. Repeatable.")
    ] = None,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: JsonOption = False,
) -> None:
    """Score models on text and on tasks.

    A model that does not fit in memory is read a layer at a time.

    \b
    Examples:
      graft eval runs/trained/model --text ko.valid.txt --prompt "Name three colours."
      graft eval base runs/trained/model --task topics.ko.jsonl --lm-eval kobest_copa --num-fewshot 5
    """
    from graft.commands.eval import EvalConfig, evaluate
    from graft.core.config import validate
    from graft.core.yaml_files import override

    flags: Result = {"text": text, "tasks": task, "lm_eval": lm_eval, "prompt": prompt}
    flags |= {"chat_template": chat_template, "num_fewshot": num_fewshot, "limit": limit}
    if not (text or task or lm_eval or prompt or overrides):
        raise InputError("There is nothing to score.", "Give --text, --task, --lm-eval or --prompt.")
    settings = override({"models": models} | _given(flags), overrides or [])
    results = evaluate(validate(EvalConfig, settings, "graft eval"))["models"]
    if as_json:
        print_json(results[0] | ({"models": results} if len(results) > 1 else {}))
    else:
        print_scores(results, *_TITLES)
        _print_samples(results)


def print_scores(models: list[Result], *kinds: str) -> None:
    """Prints a table for each kind of score that the models have: `text`, `tasks` or `lm_eval`."""
    for kind in kinds:
        cells_of = {"text": _text_cells, "tasks": _task_cells, "lm_eval": _harness_cells}[kind]
        rows = [
            {_TITLES[kind]: name, **({"model": model["model"]} if len(models) > 1 else {}), **cells}
            for name in models[0].get(kind, {})
            for model in models
            for cells in cells_of(model[kind][name])
        ]
        if rows:
            header = list(dict.fromkeys(title for row in rows for title in row))
            print_table(header, [[row.get(title, "") for title in header] for row in rows])
            print()


def _print_samples(models: list[Result]) -> None:
    for samples in zip(*(model["samples"] for model in models), strict=True):
        print(f"> {samples[0]['prompt']}")
        for model, sample in zip(models, samples, strict=True):
            speaker = f"[{model['model']}] " if len(models) > 1 else ""
            print(f"{speaker}{_printable(sample['answer'])}{'' if sample['stopped'] else ' [cut off]'}\n")


def _text_cells(text: Result) -> list[dict[str, str]]:
    cells = {
        "bits per byte": f"{text['bits_per_byte']:.4f}",
        "tokens per kilobyte": f"{text['tokens_per_kilobyte']:.1f}",
        "perplexity": f"{text['perplexity']:.2f}",
    }
    if difference := text.get("difference"):
        cells["difference"] = _with_error(difference["bits_per_byte"], difference["standard_error"], ".4f", "+")
    return [cells]


def _task_cells(task: Result) -> list[dict[str, str]]:
    cells = {"items": f"{task['items']:,}", "accuracy": _with_error(task["accuracy"], task["standard_error"], ".1%")}
    for title, key in (("by bytes", "accuracy_by_bytes"), ("chance", "chance")):
        if key in task:
            cells[title] = f"{task[key]:.1%}"
    if difference := task.get("difference"):
        cells["difference"] = _with_error(difference["accuracy"], difference["standard_error"], ".1%", "+")
    return [cells]


def _harness_cells(metrics: Result) -> list[dict[str, str]]:
    """lm-eval's keys are such as `acc,none` and `acc_stderr,none`, in which the second part names a filter."""
    rows = []
    for key, value in metrics.items():
        if "_stderr," not in key and value is not None:
            error = metrics.get(key.replace(",", "_stderr,", 1))
            rows.append({"metric": key.removesuffix(",none"), "value": _with_error(value, error, ".4f")})
    return rows


def _with_error(value: float, error: float | None, form: str, sign: str = "") -> str:
    return f"{value:{sign}{form}}" + ("" if error is None else f" ± {error:{form}}")


def chat(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this, and exit.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template, and continue the text.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="0 decodes greedily. Default: the model's own.")
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(metavar="N", help="The longest answer. Default: 512.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the sampling repeatable.")] = None,
    overrides: SetOption = None,
    quiet: QuietOption = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each answer as one JSON object.")] = False,
) -> None:
    """Talk to a model in the terminal.

    Each line is a message. /clear starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D ends.

    \b
    Examples:
      graft chat runs/trained/model
      graft chat base+runs/trained/adapter --prompt "Name three colours." --temperature 0
    """
    from graft.commands.chat import ChatConfig, open_chat
    from graft.core.config import validate
    from graft.core.yaml_files import override

    flags = {"raw": raw, "system": system, "temperature": temperature, "max_new_tokens": max_new_tokens, "seed": seed}
    config = validate(ChatConfig, override({"model": model} | _given(flags), overrides or []), "graft chat")
    with open_chat(config) as conversation:
        if prompt is None:
            _converse(conversation, as_json)
        else:
            _answer(conversation, prompt, as_json)


def _converse(conversation: "Chat", as_json: bool) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401
        note("/clear starts a new conversation, Ctrl-C stops an answer, and /exit or Ctrl-D ends.")
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "").strip("\r\ufeff")
        except EOFError:
            return
        except UnicodeDecodeError:
            raise InputError("The input is not in the terminal's encoding.", "Give it as UTF-8.") from None
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            conversation.messages.clear()
        elif line.strip():
            try:
                _answer(conversation, line, as_json)
            except (KeyboardInterrupt, InputError) as error:
                if not is_typed:
                    raise
                print(describe(error) if isinstance(error, InputError) else "", file=sys.stderr)


def _answer(conversation: "Chat", prompt: str, as_json: bool) -> None:
    with closing(conversation.reply(prompt)) as pieces:
        if as_json:
            print_json({"prompt": prompt, "answer": "".join(pieces), "stopped": conversation.stopped})
            sys.stdout.flush()
            return
        for piece in pieces:
            print(_printable(piece), end="", flush=True)
    print(flush=True)
    if not conversation.stopped:
        note("[cut off]")


def _given(flags: Result) -> Result:
    return {key: value for key, value in flags.items() if value is not None and value is not False}


def _printable(text: str) -> str:
    """Leaves out the control characters by which a model's text could command the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
