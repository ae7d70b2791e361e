"""A merge from start to finish: the weights, and then the files that make them a model."""

from dataclasses import replace

from graft.core.hosts import Hosts
from graft.core.output import Output
from graft.core.progress import spending, warn
from graft.core.storage import Json
from graft.merge.config import MergeConfig
from graft.merge.engine.schedule import run_plan
from graft.merge.engine.state import MergeState
from graft.merge.engine.worker import MergeWorker
from graft.merge.plan import MergePlan
from graft.merge.report import UNRELATED, config_text, model_card, ranking, report_page
from graft.merge.resume import check_unchanged_while_merging, start_or_resume
from graft.models.card import public_names
from graft.models.config import CONFIG_FILE
from graft.models.writing.folder import finish_folder, start_folder
from graft.models.writing.side_files import note_left_behind
from graft.weights.writer import Writer


def run_merge(config: MergeConfig, plan: MergePlan, estimate: Json, output: Output, hosts: Hosts) -> Json:
    """Writes the model, resuming wherever the claimed `output` stopped. Returns `estimate` with what was learned."""
    out, names = output.path, plan.inputs.names
    writer = Writer(out, [tensor.output for tensor in plan.tensors], config.max_shard_size)
    state = start_or_resume(plan, writer, output)
    start_folder(out, [writer])
    _write_tensors(config, plan, writer, state, output, hosts)
    check_unchanged_while_merging(plan.inputs, output)

    skipped = [{"model": names[bad.model], "tensor": bad.tensor, "problem": bad.problem} for bad in state.skipped]
    ranked = ranking(names, state.distances())
    if far := [each["model"] for each in ranked if each["outlier"] or each["distance"] > UNRELATED]:
        how = "look unrelated to each other" if len(far) == len(ranked) else "are far from the rest"
        warn(f"These models {how}: {', '.join(far)}. See report.html.")
    result = {"model": str(out), **estimate, "skipped": skipped, "distances": ranked}
    result["report"] = str(out / "report.html")
    result["files"] = [*writer.shards, CONFIG_FILE] if plan.config else list(writer.shards)
    texts = {
        "mergekit_config.yml": config_text(config, plan.inputs),
        "report.html": report_page(config.merge_method, estimate, public_names(plan.inputs.models), state),
    }
    card = model_card(config, plan.inputs, state.skipped) if config.write_model_card else None
    files = plan.files | {name: text.encode(errors="replace") for name, text in texts.items()}
    if plan.config:
        note_left_behind(plan.inputs.models[0], files)
    finish_folder(out, [writer], files, plan.config or None, card=card)
    return result


def _write_tensors(
    config: MergeConfig, plan: MergePlan, writer: Writer, state: MergeState, output: Output, hosts: Hosts
) -> None:
    tensors = plan.tensors
    # Work that was recorded without this key put every tensor through the method, so the rest must do the same.
    if not output.remember("keeps_equal_tensors", lambda: not state.done):
        tensors = [replace(tensor, keep_if_equal=False) for tensor in tensors]
    worker = MergeWorker(
        checkpoints=plan.inputs.weights,
        writer=writer,
        seed=config.seed,
        absurd_ratio=config.absurd_ratio,
        skip_bad=config.on_bad_donor == "skip",
        memory=config.memory - plan.bytes_held,
        cores=config.threads or hosts.cores,
    )
    with spending("step"):
        run_plan(tensors, plan.inputs.names, worker, state, hosts)
