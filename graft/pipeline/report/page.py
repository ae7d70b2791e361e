"""Fills the template of `report.html`, which escapes all that it is given."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from graft import __version__
from graft.core.chart import STYLE, Line, draw, line_chart
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.core.records import RecordFormat
from graft.core.storage import Json
from graft.core.time_account import TimeAccount
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.stages import BranchStage, EvalStage, ExpandStage, TrainStage, stage_named
from graft.pipeline.report.break_even import base_scores
from graft.pipeline.report.curves import training_section
from graft.pipeline.report.runs import Run, main_run, read_runs, with_ancestors
from graft.pipeline.report.sharing import without_local_paths
from graft.pipeline.report.summary import lm_eval_rows, samples_by_prompt, score_table, task_rows
from graft.tokenizer.statistics import TEXTS, curve_table, pieces

PASSAGE_BYTES = 360
PASSAGES = RecordFormat("record of a report's passages")
SIGNATURE = re.compile(rb"Written by graft \S+</footer>")  # at the end of every report


@dataclass(frozen=True)
class Page:
    name: str
    state: str | None  # of a job that has not finished
    verdict: Json | None
    stages: list[Json] = field(default_factory=list)
    evals: Json = field(default_factory=dict)
    trainings: list[Json] = field(default_factory=list)
    vocabularies: Json = field(default_factory=dict)
    model: str | None = None
    exports: list[Json] = field(default_factory=list)
    account: TimeAccount | None = None

    def render(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        page = templates.get_template("page.html.jinja")
        return page.render(vars(self), version=__version__, draw=draw, chart_style=STYLE)


def recipe_page(folder: RunFolder, commands: dict[str, str], run: Json, reads_inputs: bool) -> Page:
    """Returns the page of a recipe, of whose stages `run` holds those that have finished.

    Without `reads_inputs`, nothing outside the folder is read.
    """
    results, vocabularies, evals = run["stages"], {}, {}
    for name in results:
        stage, result = folder.recipe.stages[name], results[name]["result"]
        if isinstance(stage, ExpandStage) and result.get("curve"):
            vocabularies[name] = _vocabulary_section(result)
        elif isinstance(stage, EvalStage):
            evals[name] = _eval_section(folder, stage, result, run["verdict"], reads_inputs)
    trainings = _training_sections(folder, results)
    latest = next((section["verdict"] for section in reversed(trainings) if section["verdict"]), None)
    exports = [{"hub": None} | each["result"] for each in results.values() if each["command"] == "export"]
    public = {"verdict": run["verdict"] or latest, "evals": evals, "model": run["model"], "exports": exports}
    return Page(
        folder.recipe.name,
        None if results.keys() == commands.keys() else "unfinished",
        stages=[{"name": name, "command": commands[name], "is_finished": name in results} for name in commands],
        trainings=trainings,
        vocabularies=vocabularies,
        **without_local_paths(public, folder),
    )


def _training_sections(folder: RunFolder, results: Json) -> list[Json]:
    """Returns a section for each training stage. A branch joins that of the stage that it went on from."""
    runs: dict[str, list[Run]] = {}
    roots: dict[str, str] = {}
    mains: dict[str, Run] = {}
    for name, stage in folder.recipe.stages.items():
        if isinstance(stage, TrainStage | BranchStage):
            own = read_runs(folder.out(stage), name)
            if any(run.parent for run in own) and (parent := stage_named(stage.parent)) in roots:
                roots[name] = roots[parent]
                runs[roots[name]] += own
            else:
                roots[name], runs[name] = name, with_ancestors(own)
            mains[roots[name]] = main_run(own)
    return [
        training_section(name, runs[name], mains[name], base_scores(folder.recipe, folder.recipe.stages[name], results))
        for name in runs
    ]


def _vocabulary_section(result: Json) -> Json:
    curve = result["curve"]
    header, rows = curve_table(curve)
    lines = [
        Line(TEXTS[text], [(point["added"], point["tokens_per_kilobyte"][text]) for point in curve], style)
        for style, text in enumerate(curve[0]["tokens_per_kilobyte"])
    ]
    marks = [(point["added"], "chosen") for point in curve if point["chosen"]]
    return {
        "chart": line_chart("Tokens per kB", lines, "new tokens", marks=marks, from_zero=True),
        "header": header,
        "rows": list(zip(curve, rows, strict=True)),
        "rule": result.get("rule"),
    }


def _eval_section(folder: RunFolder, stage: EvalStage, scores: Json, verdict: Json | None, reads_inputs: bool) -> Json:
    texts, rows = score_table(scores)
    compared = [verdict["base"], verdict["model"]] if verdict else stage.models
    return {
        "texts": texts,
        "rows": rows,
        "tasks": task_rows(scores),
        "lm_eval": lm_eval_rows(scores),
        "samples": samples_by_prompt(scores),
        "tokenized": _tokenized_passages(folder, stage, compared if reads_inputs else []),
    }


def _tokenized_passages(folder: RunFolder, stage: EvalStage, models: list[str]) -> Json:
    """Returns a passage of each text as each model splits it. The run keeps a copy, which serves with no `models`."""
    copy, tokenized = folder.output.private / f"passages-{stage.name}.json", {}
    if models:
        with suppress(InputError):  # those files are gone
            tokenizers = {model: load_tokenizer(open_model(folder.resolve(model))) for model in models}
            for name, pattern in stage.config.text.items():
                passage = _passage(pattern, stage.config.text_field)
                tokenized[name] = {model: pieces(tokenizer, passage) for model, tokenizer in tokenizers.items()}
            PASSAGES.write(copy, {"texts": tokenized})
    return PASSAGES.read(copy).get("texts", {})


def _passage(pattern: str, text_field: str) -> str:
    """Returns the start of the first document. It is always the first, so that nobody picks a flattering one."""
    text = " ".join(next(read_corpus(pattern, text_field))[: 10 * PASSAGE_BYTES].split())
    start = text.encode()[:PASSAGE_BYTES].decode(errors="ignore")
    return text if start == text else start.rpartition(" ")[0] or start
