"""`graft heal`: replaces bad values, restores mismatched special tokens, and says what it changed."""

from dataclasses import asdict, replace

from graft.core.config import Config, ModelRef
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, Location
from graft.models.checks import weights_to_check
from graft.models.checks.healing import Healed, Reference
from graft.models.checks.special_tokens import SettingEdit, SpecialTokens
from graft.models.checks.structure import missing_head_findings, vocabulary_findings
from graft.models.folder import Model
from graft.models.tokenizer.files import ROLES
from graft.models.writing.destinations import hub_pins, is_one_file, open_input, safetensors_output, write_model
from graft.models.writing.plan import WritePlan, parts_to_write, path_in, plan_folder

MANY_ZEROS = 0.01  # of a tensor's values


class HealConfig(Config):
    """What to heal.

    Attributes:
        model: The damaged model or pipeline.
        reference: A healthy model that it was trained or merged from. Without one, bad values become zero.
    """

    model: ModelRef
    reference: ModelRef | None = None


def heal(config: HealConfig, out: Location) -> Json:
    """Writes a repaired copy of a model. Call it again to resume.

    Args:
        config: The model, and its reference.
        out: A folder, or one file if the name ends in .safetensors.

    Returns:
        The keys that `reshard` returns, and three lists: the `changes` to values, their counts for each tensor in
        `healed`, and the settings that were `restored`.

    Raises:
        InputError: A model cannot be read, the reference is not related to it, or `out` holds something else.
        JobError: Reading or writing failed.
    """
    output = safetensors_output(out, "heal", config)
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
    report: Json = {"healed": [], "changes": [], "restored": []}
    for folder, part in parts.items():
        _report_values(part, healed[folder], report)
    for folder, own in tokens.items():
        for edit in _token_edits(own, reference_tokens.get(folder)):
            placed = replace(edit, file=path_in(folder, edit.file))
            placed.apply(plan.files)
            report["restored"].append(asdict(placed))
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


def _report_values(model: Model, healed: Healed, report: Json) -> None:
    if healed.bounds and healed.base is not model.stored:
        warn(f"{model.name} is FP8. It is written with its scales applied, since a repair may not fit its block.")
    for name in healed.bounds:
        counts, changes = healed.report(name)
        report["healed"].append({"model": model.name, **counts})
        report["changes"] += [{"model": model.name, **change} for change in changes]
        if counts["zeroed"] > max(1, MANY_ZEROS * counts["values"]):
            warn(f"{counts['zeroed']:,} values of {name} become zero. With that many, the model may work poorly.")


def _token_edits(own: SpecialTokens, reference: SpecialTokens | None) -> list[SettingEdit]:
    """Returns the edits that restore the special tokens, and warns about what stays wrong."""
    unhealed = [*vocabulary_findings(own.model, own.tokens), *missing_head_findings(own.model)]
    edits = []
    for role in ROLES:
        if finding := own.finding(role):
            repairs = own.edits_to_match(reference, role) if reference else []
            edits += repairs
            if not repairs:
                unhealed.append(finding)
    for finding in unhealed:
        warn(f"Not healed in {own.model.name}: {finding.cause}")
    return edits
