"""`graft heal`: replaces bad values, restores mismatched special tokens, and says what it changed."""

from dataclasses import asdict, replace

from graft.core.config import Config, ModelRef
from graft.core.errors import InputError, Problems
from graft.core.progress import note
from graft.core.storage import Json, Location
from graft.models.checks import Finding, weights_to_check
from graft.models.checks.healing import Healed, Reference
from graft.models.checks.special_tokens import SpecialTokens
from graft.models.checks.structure import findings_of
from graft.models.folder import Model
from graft.models.tokenizer.files import ROLES
from graft.models.writing.destinations import (
    hub_pins,
    is_one_file,
    open_input,
    result_without_inputs,
    safetensors_output,
    write_model,
)
from graft.models.writing.plan import FolderPlan, WritePlan, parts_to_write, path_in, plan_folder
from graft.models.writing.self_check import model_in, output_mismatches


class HealConfig(Config):
    """What to heal.

    Attributes:
        model: The damaged model or pipeline.
        reference: A healthy model that it was trained or merged from. Without one, a few bad values become zero.
    """

    model: ModelRef
    reference: ModelRef | None = None


def heal(config: HealConfig, out: Location) -> Json:
    """Writes a repaired copy of a model. Call it again to resume.

    Args:
        config: The model, and its reference.
        out: A folder, or one file if the name ends in .safetensors.

    Returns:
        The keys that `reshard` returns, and four lists: the `changes` to values, their counts for each tensor in
        `healed`, the settings that were `restored`, and the findings that stay `unhealed`, as `inspect` gives them.

    Raises:
        InputError: A model cannot be read, the reference is not related to it, too many values have no replacement,
            or `out` holds something else.
        JobError: Reading or writing failed.
    """
    output = safetensors_output(out, "heal", config)
    if result := result_without_inputs(output):
        return result
    weights_only = is_one_file(output)
    with Problems() as problems:
        model = open_input(config.model, output, problems)
        parts = parts_to_write(model, weights_only)
        reference = open_input(config.reference, output, problems) if config.reference else None
        reference_parts = _matching_parts(reference, parts) if reference else {}
        references = {folder: Reference(part, parts[folder]) for folder, part in reference_parts.items()}
        weights = {folder: weights_to_check(part) for folder, part in parts.items()}
        tokens = {} if weights_only else _special_tokens(parts)
        reference_tokens = {} if weights_only else _special_tokens(reference_parts)

    healed = {folder: Healed(weights[folder], references.get(folder)) for folder in parts}
    damaged = {folder: each for folder, each in healed.items() if each.bounds}
    plan = plan_folder(model, weights_only=weights_only, edited=damaged)
    plan.plans = list(map(_with_reference, plan.plans))
    plan.may_mismatch = True
    report: Json = {"healed": [], "changes": [], "restored": [], "unhealed": []}
    with Problems() as problems:
        for folder, part in parts.items():
            _report_values(part, healed[folder], report, problems)
    for folder, own in tokens.items():
        unhealed = _restore_tokens(own, reference_tokens.get(folder), plan, folder, report)
        tensors = next(each.tensors for each in plan.plans if each.folder == folder)
        unhealed += findings_of(own.model, output_mismatches(tensors, *model_in(plan.files, folder)))
        report["unhealed"] += map(asdict, unhealed)
    return write_model(output, plan, hub_pins(model, reference), report)


def _matching_parts(reference: Model, parts: dict[str, Model]) -> dict[str, Model]:
    theirs = reference.parts()
    if not theirs.keys() & parts.keys():
        fix = "Give a pipeline for a pipeline, and one model's folder for one model."
        raise InputError(f"{reference.name} is not laid out like the model to heal.", fix)
    return {folder: theirs[folder] for folder in parts if folder in theirs}


def _special_tokens(parts: dict[str, Model]) -> dict[str, SpecialTokens]:
    return {folder: SpecialTokens(part) for folder, part in parts.items()}


def _with_reference(plan: WritePlan) -> WritePlan:
    """Counts the reference as an input if values come from it, so that a change to it is noticed."""
    if isinstance(plan.weights, Healed) and plan.weights.reference:
        return replace(plan, inputs=(*plan.inputs, plan.weights.reference.model))
    return plan


def _report_values(model: Model, healed: Healed, report: Json, problems: Problems) -> None:
    if healed.bounds and healed.base is not model.stored:
        note(f"{model.name} is FP8. It is written with its scales applied, since a repair may not fit its block.")
    for name in healed.bounds:
        with problems.checking(model.name):
            counts, changes = healed.report(name)
            report["healed"].append({"model": model.name, **counts})
            report["changes"] += [{"model": model.name, **change} for change in changes]


def _restore_tokens(
    own: SpecialTokens, reference: SpecialTokens | None, plan: FolderPlan, folder: str, report: Json
) -> list[Finding]:
    """Gives the planned files the reference's special tokens where they are wrong. Returns what stays wrong."""
    unrepaired = []
    for role in filter(own.is_wrong, ROLES):
        edits = own.edits_to_match(reference, role) if reference else []
        for edit in edits:
            placed = replace(edit, file=path_in(folder, edit.file))
            placed.apply(plan.files)
            report["restored"].append(asdict(placed))
        if not edits:
            unrepaired.append(role)
    return list(own.findings(unrepaired))
