"""A merge from start to finish: the weights, and then the files that make them a model."""

from upath import UPath

from graft.core.hosts import Hosts
from graft.core.output import Output
from graft.core.progress import note, warn
from graft.core.storage import Json, is_file, write_whole
from graft.merge.card import model_card, recipe_text
from graft.merge.config import MergeConfig
from graft.merge.engine.schedule import run_plan
from graft.merge.engine.state import MergeState
from graft.merge.engine.worker import MergeWorker
from graft.merge.pins import check_pins, pin
from graft.merge.plan import MergePlan
from graft.merge.report import ranking, report_page
from graft.models.config import write_config
from graft.weights.writer import Writer


def is_finished(record: Json, out: UPath) -> bool:
    """`rm OUT/*` leaves the hidden record, so the files are looked for too."""
    return "result" in record and all(is_file(out / name) for name in record["result"].get("files", ()))


def run_merge(config: MergeConfig, blueprint: MergePlan, facts: Json, output: Output, hosts: Hosts) -> Json:
    """Goes on from wherever the claimed `output` stopped. Returns `facts` with what was learned."""
    donors, out = blueprint.donors, output.path
    state = MergeState(output.private, len(donors.models))
    writer = Writer(out, [plan.output for plan in blueprint.plans], config.max_shard_size)
    if state.done and not writer.can_resume():
        warn(f"Weights that were written to {out} are gone, so the merge starts again.")
        state.clear()
    pin(blueprint, writer, output, has_work=bool(state.done))
    if state.done:
        note(f"Resuming: {len(state.done):,} of {len(blueprint.plans):,} tensors are done.")
    writer.create()
    worker = MergeWorker(
        donors=[model.weights for model in donors.models],
        writer=writer,
        seed=config.seed,
        absurd_ratio=config.absurd_ratio,
        skip_bad=config.on_bad_donor == "skip",
        memory=config.memory,
        cores=config.threads or hosts.cores,
    )
    run_plan(blueprint.plans, donors.names, worker, state, hosts)
    check_pins(output)
    writer.finish()

    skipped = [{"model": donors.names[f.donor], "tensor": f.tensor, "problem": f.problem} for f in state.skipped]
    ranked = ranking(donors.names, state.distances())
    if outliers := [each["model"] for each in ranked if each["outlier"]]:
        warn(f"These donors are far from the rest: {', '.join(outliers)}. See report.html.")
    result = {"model": str(out), **facts, "skipped": skipped, "distances": ranked, "report": str(out / "report.html")}
    result["files"] = [*writer.shards, *["config.json"] * bool(blueprint.config)]
    texts = {
        "mergekit_config.yml": recipe_text(config, donors),
        "report.html": report_page(result, donors.names, state.distances()),
    }
    if config.write_model_card:
        texts["README.md"] = model_card(config, donors, skipped)
    for name, data in (blueprint.files | {name: text.encode(errors="replace") for name, text in texts.items()}).items():
        write_whole(out / name, data)
    if blueprint.config:
        write_config(out, blueprint.config, blueprint.dtype)
    return result
