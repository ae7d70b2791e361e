"""Writes `report.html` from its template. The template escapes everything but the charts."""

from pathlib import Path

import jinja2
from upath import UPath

from graft import __version__
from graft.core.corpus import read_corpus
from graft.core.errors import InputError
from graft.core.output import ALL_KEYS
from graft.core.privacy import allowed_mode, restrict
from graft.core.records import RecordFormat
from graft.core.storage import Json, write_whole
from graft.core.time_account import current_account
from graft.models.lookup import open_model
from graft.models.output import ModelOutput
from graft.models.tokenizer.reader import load_tokenizer
from graft.pipeline.recipes.folder import REPORT, RunFolder
from graft.pipeline.recipes.stages import EvalStage, ExpandStage, TrainStage
from graft.pipeline.report.chart import loss_curve, vocabulary_curve
from graft.pipeline.report.sharing import without_local_paths
from graft.pipeline.report.summary import samples_by_prompt, score_table
from graft.tokenizer.statistics import curve_table, pieces

PASSAGE_BYTES = 360
PASSAGES = RecordFormat("record of a report's passages")


def write_report(folder: RunFolder, run: Json) -> UPath:
    """Writes the page for a finished run's result, and returns its path."""
    curves, vocabularies, evals = {}, {}, {}
    for name, stage in folder.recipe.stages.items():
        result = run["stages"][name]["result"]
        if isinstance(stage, TrainStage):
            curves[name] = loss_curve(folder.metrics[name])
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
        name=folder.recipe.name,
        curves=curves,
        vocabularies=vocabularies,
        account=current_account(),
        version=__version__,
        **without_local_paths({"run": run, "evals": evals}, folder),
    )
    path = folder.path / REPORT
    write_whole(path, page.encode(errors="replace"))
    _keep_private(folder)
    return path


def _keep_private(folder: RunFolder) -> None:
    """Makes the report, the records and the log as private as the stages' inputs, which they quote."""
    files = []
    for stage in folder.recipe.stages.values():
        output = ModelOutput(folder.out(stage), stage.command, safe=ALL_KEYS)
        output.check()
        files += output.input_files()
    mask = allowed_mode(files, folder.path)
    for path in (folder.path / REPORT, folder.output.private):
        restrict(path, mask)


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
    tokenized = _tokenized_passages(folder, stage, compared)
    return {"texts": texts, "rows": rows, "samples": samples_by_prompt(scores), "tokenized": tokenized}


def _tokenized_passages(folder: RunFolder, stage: EvalStage, models: list[str]) -> Json:
    """Returns a passage of each text as each model splits it. The run keeps a copy, for when those files are gone."""
    copy, tokenized = folder.output.private / f"passages-{stage.name}.json", {}
    try:
        tokenizers = {model: load_tokenizer(open_model(folder.resolve(model))) for model in models}
        for name, pattern in stage.config.text.items():
            passage = _passage(pattern, stage.config.text_field)
            tokenized[name] = {model: pieces(tokenizer, passage) for model, tokenizer in tokenizers.items()}
    except InputError:
        return PASSAGES.read(copy).get("texts", {})
    PASSAGES.write(copy, {"texts": tokenized})
    return tokenized


def _passage(pattern: str, text_field: str) -> str:
    """Returns the start of the first document. It is always the first, so that nobody picks a flattering one."""
    text = " ".join(next(read_corpus(pattern, text_field))[: 10 * PASSAGE_BYTES].split())
    start = text.encode()[:PASSAGE_BYTES].decode(errors="ignore")
    return text if start == text else start.rpartition(" ")[0] or start
