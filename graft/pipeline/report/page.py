"""Gathers what the page shows, and fills in its template. The template escapes everything but the charts."""

from pathlib import Path

import jinja2
from upath import UPath

from graft import __version__
from graft.core.corpus import read_corpus
from graft.core.storage import Json, write_whole
from graft.models.lookup import open_model
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.preflight import stage_config
from graft.pipeline.recipes.recipe import Stage
from graft.pipeline.report.chart import loss_curve, vocabulary_curve
from graft.pipeline.report.table import samples_by_prompt, score_table
from graft.tokenizer.pieces import pieces
from graft.tokenizer.tradeoff import curve_table
from graft.trainer.metrics import read_metrics

PASSAGE_BYTES = 360


def write_report(folder: RunFolder, run: Json) -> UPath:
    stages = folder.recipe.stages.values()
    curves = {stage.name: loss_curve(read_metrics(folder.of(stage))) for stage in stages if stage.command == "train"}
    evals = {stage.name: _eval_section(folder, stage, run) for stage in stages if stage.command == "eval"}
    expansions = {name: stage["result"] for name, stage in run["stages"].items() if stage["command"] == "expand"}
    vocabularies = {name: _vocabulary_section(result) for name, result in expansions.items() if result["curve"]}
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
    write_whole(path := folder.path / "report.html", page.encode(errors="replace"))
    return path


def _vocabulary_section(result: Json) -> Json:
    header, rows = curve_table(curve := result["curve"])
    return {
        "svg": vocabulary_curve(curve),
        "header": header,
        "rows": zip(curve, rows, strict=True),
        "rule": result["rule"],
    }


def _eval_section(folder: RunFolder, stage: Stage, run: Json) -> Json:
    scores = run["stages"][stage.name]["result"]
    texts, rows = score_table(scores)
    compared = [run["verdict"]["base"], run["verdict"]["model"]] if run["verdict"] else stage.models
    codecs = {model: load_tokenizer(open_model(folder.resolve(model))) for model in compared}
    config = stage_config(folder, stage)
    passages = {name: _passage(pattern, config.text_field) for name, pattern in config.text.items()}
    cuts = {name: {model: pieces(codec, text) for model, codec in codecs.items()} for name, text in passages.items()}
    return {"texts": texts, "rows": rows, "samples": samples_by_prompt(scores), "cuts": cuts}


def _passage(pattern: str, text_field: str) -> str:
    """The start of the first document, so that nobody picks a flattering one."""
    text = " ".join(next(read_corpus(pattern, text_field))[: 10 * PASSAGE_BYTES].split())
    start = text.encode()[:PASSAGE_BYTES].decode(errors="ignore")
    return text if start == text else start.rpartition(" ")[0] or start
