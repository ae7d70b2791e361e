"""Writes `report.html` from its template. The template escapes everything but the charts."""

from pathlib import Path

import jinja2
from upath import UPath

from graft import __version__
from graft.core.corpus import read_corpus
from graft.core.storage import Json, write_whole
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.stages import EvalStage, ExpandStage, TrainStage
from graft.pipeline.report.chart import loss_curve, vocabulary_curve
from graft.pipeline.report.summary import samples_by_prompt, score_table
from graft.tokenizer.statistics import curve_table, pieces
from graft.trainer.metrics import read_metrics

PASSAGE_BYTES = 360


def write_report(folder: RunFolder, run: Json) -> UPath:
    """Writes the page for a finished run's result, and returns its path."""
    curves, vocabularies, evals = {}, {}, {}
    for name, stage in folder.recipe.stages.items():
        result = run["stages"][name]["result"]
        if isinstance(stage, TrainStage):
            curves[name] = loss_curve(read_metrics(folder.out(stage)))
        elif isinstance(stage, ExpandStage) and result["curve"]:
            vocabularies[name] = _vocabulary_section(result)
        elif isinstance(stage, EvalStage):
            evals[name] = _eval_section(folder, stage, result, run["verdict"])
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html.jinja").render(
        name=folder.recipe.name, run=run, curves=curves, vocabularies=vocabularies, evals=evals, version=__version__
    )
    path = folder.path / "report.html"
    write_whole(path, page.encode(errors="replace"))
    return path


def _vocabulary_section(result: Json) -> Json:
    curve = result["curve"]
    header, rows = curve_table(curve)
    return {
        "svg": vocabulary_curve(curve),
        "header": header,
        "rows": zip(curve, rows, strict=True),
        "rule": result["rule"],
    }


def _eval_section(folder: RunFolder, stage: EvalStage, scores: Json, verdict: Json | None) -> Json:
    texts, rows = score_table(scores)
    compared = [verdict["base"], verdict["model"]] if verdict else stage.models
    tokenizers = {model: load_tokenizer(open_model(folder.resolve(model))) for model in compared}
    tokenized = {}
    for name, pattern in stage.config.text.items():
        passage = _passage(pattern, stage.config.text_field)
        tokenized[name] = {model: pieces(tokenizer, passage) for model, tokenizer in tokenizers.items()}
    return {"texts": texts, "rows": rows, "samples": samples_by_prompt(scores), "tokenized": tokenized}


def _passage(pattern: str, text_field: str) -> str:
    """Returns the start of the first document. It is always the first, so that nobody picks a flattering one."""
    text = " ".join(next(read_corpus(pattern, text_field))[: 10 * PASSAGE_BYTES].split())
    start = text.encode()[:PASSAGE_BYTES].decode(errors="ignore")
    return text if start == text else start.rpartition(" ")[0] or start
