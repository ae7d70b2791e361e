"""`graft heal`: replaces bad values, restores mismatched special tokens, and says what it changed."""

import json
from dataclasses import asdict

from graft.core.config import Config
from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, Location
from graft.models.checks.healing import Healed, Reference
from graft.models.checks.scan import judged_weights
from graft.models.checks.special_tokens import SpecialTokens
from graft.models.checks.structure import headless_findings, row_findings, token_rows
from graft.models.folder import Model
from graft.models.tokenizer.roles import ROLES
from graft.models.writing.destinations import is_one_file, reopen, safetensors_output, write_model
from graft.models.writing.draft import draft_folder, parts_to_write
from graft.models.writing.side_files import Files, as_file, content

MANY = 0.01  # of a tensor's values


class HealConfig(Config):
    model: str
    reference: str | None = None


def heal(config: HealConfig, out: Location) -> Json:
    """Returns what `reshard` does, with `changes` to values, their counts in `healed`, and `restored` settings."""
    output = safetensors_output(out, "heal", config.model_dump(mode="json"))
    with Problems() as problems:
        model = reopen(config.model, output, problems)
        parts = parts_to_write(model, is_one_file(output))
        relative = reopen(config.reference, output, problems) if config.reference else None
        relatives = _relatives(relative, parts) if relative else {}
        references = {folder: Reference(relatives[folder], parts[folder]) for folder in relatives}
        weights = {folder: judged_weights(part) for folder, part in parts.items()}
        tokens = {} if is_one_file(output) else _special_tokens(parts)
        sound_tokens = {} if is_one_file(output) else _special_tokens(relatives)

    healed = {folder: Healed(weights[folder], references.get(folder)) for folder in parts}
    damaged = {folder: each for folder, each in healed.items() if each.bounds}
    draft = draft_folder(model, bare=is_one_file(output), edited=damaged)
    facts: Json = {"healed": [], "changes": [], "restored": []}
    for folder, part in parts.items():
        _report_values(part, healed[folder], facts)
    for folder, own in tokens.items():
        facts["restored"] += _restore_tokens(own, sound_tokens.get(folder), f"{folder}/".lstrip("/"), draft.files)
    return write_model(output, model, draft, facts, relative)


def _relatives(reference: Model, parts: dict[str, Model]) -> dict[str, Model]:
    theirs = reference.parts()
    if not theirs.keys() & parts.keys():
        mend = "Give a pipeline for a pipeline, and one model's folder for one model."
        raise InputError(f"{reference.name} is not laid out like the model to heal.", mend)
    return {folder: theirs[folder] for folder in parts if folder in theirs}


def _report_values(model: Model, healed: Healed, facts: Json) -> None:
    if healed.bounds and healed.base is not model.stored:
        warn(f"{model.name} is FP8. It is written with its scales applied, since a repair may not fit its block.")
    for name in healed.bounds:
        counts, changes = healed.report(name)
        facts["healed"].append({"model": model.name, **counts})
        facts["changes"] += [{"model": model.name, **change} for change in changes]
        if counts["zeroed"] > max(1, MANY * counts["values"]):
            warn(f"{counts['zeroed']:,} values of {name} become zero. That many may leave the model poor.")


def _special_tokens(parts: dict[str, Model]) -> dict[str, SpecialTokens]:
    return {folder: SpecialTokens(part, token_rows(part)) for folder, part in parts.items()}


def _restore_tokens(own: SpecialTokens, theirs: SpecialTokens | None, prefix: str, files: Files) -> list[Json]:
    """Edits `files`, and warns of what stays wrong."""
    model = own.model
    left = [finding.cause for finding in (*row_findings(model, own), *headless_findings(model))]
    restored = []
    for role in ROLES:
        if fault := own.fault(role):
            edits = own.restored(role, theirs) if theirs else []
            left += [] if edits else [fault[1]]
            restored += edits
    for edit in restored:
        files[prefix + edit.file] = as_file(json.loads(content(files[prefix + edit.file])) | {edit.key: edit.new})
    for cause in left:
        warn(f"Not healed in {model.name}: {cause}")
    return [asdict(edit) | {"file": prefix + edit.file} for edit in restored]
