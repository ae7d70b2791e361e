"""`graft inspect`: what models are, what is wrong with them, and whether they fit together."""

import math
from dataclasses import asdict
from typing import Annotated

from pydantic import BeforeValidator, Field

from graft.core.config import Config, as_list
from graft.core.errors import InputError, Problems
from graft.core.storage import Json
from graft.export.diffusion import suggest_export
from graft.models.checks.findings import Finding, as_findings
from graft.models.checks.special_tokens import SpecialTokens
from graft.models.checks.structure import describe, row_findings, tie_findings, token_rows
from graft.models.checks.values import examine_values
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.shards import NoModel, is_one_of_several, joined_name


class InspectConfig(Config):
    models: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    quick: bool = False


def inspect(config: InspectConfig) -> Json:
    """Returns `models` and `findings`, and for several models `mergeable` and `distances`."""
    models: list[Model] = []
    with Problems() as problems:
        for reference in config.models:
            with problems.checking():
                models += _open_parts(reference)
        _check_not_shards(models)
    findings: list[Finding] = []
    facts = [{"model": model.name} | _examine(model, config.quick, findings) for model in models]
    unreadable = {finding.model for finding in findings if finding.kind in ("file", "checksum")}
    readable = [model for model in models if model.name not in unreadable]

    result: Json = {"models": facts}
    if not (compared := len(config.models) > 1):
        suggest_export(config.models[0], {name for model in readable for name in model.stored.tensors})
    for group in () if config.quick else [readable] if compared else [[model] for model in readable]:
        found, distances = examine_values(group)
        findings += found
        if compared:
            pairs = ((a, b, distances[i, k]) for k, b in enumerate(group) for i, a in enumerate(group[:k]))
            result["distances"] = [
                {"models": [a.name, b.name], "distance": round(float(d), 6) if math.isfinite(d) else None}
                for a, b, d in pairs
            ]
    if compared:
        if not unreadable:
            findings += _obstacles_to_merging(config.models)
        stoppers = ("file", "checksum", "merge", "non-finite", "absurd")
        result["mergeable"] = not any(finding.kind in stoppers for finding in findings)
    return result | {"findings": [asdict(finding) for finding in dict.fromkeys(findings)]}


def _open_parts(reference: str) -> list[Model]:
    """Refuses only what is no model at all. Damage is for `_examine` to find, and so is a pipeline's empty part."""
    model = open_model(reference)
    try:
        if not model.is_pipeline:
            describe(model)
    except NoModel:
        raise
    except InputError:
        pass
    return list(model.parts().values())


def _check_not_shards(models: list[Model]) -> None:
    """As `folder/*` names them. That they cannot be merged is no answer to someone who wants them joined."""
    shards = {model.entry for model in models if model.entry and is_one_of_several(model.entry.name)}
    if len(shards) > 1 and len({(shard.parent, joined_name(shard.name)) for shard in shards}) == 1:
        raise InputError("These are shards of one model.", f"Name their folder, {shards.pop().parent}.")


def _examine(model: Model, quick: bool, findings: list[Finding]) -> Json:
    """Everything but the values."""
    facts: Json = {}
    with as_findings(findings, model.name, "file"):
        facts = describe(model)
    if not facts:
        return facts
    mend = "`graft reshard` writes a clean copy. Or delete the files that are out of date."
    findings += [Finding(model.name, "stale-index", doubt, mend) for doubt in model.doubts]
    with as_findings(findings, model.name, "tokenizer"):
        special = SpecialTokens(model, token_rows(model))
        facts["vocabulary"]["tokens"] = len(special.tokenizer.tokens) if special.tokenizer else None
        findings += [*row_findings(model, special), *special.findings()]
    if model.is_training_checkpoint:
        from graft.weights.training.saved import SavedState

        saved = SavedState(model.folder)
        facts["training"] = saved.describe()
        findings += [
            Finding(model.name, "checksum", fault.cause, fault.mend) for fault in ([] if quick else saved.damage())
        ]
    else:
        findings += tie_findings(model, quick)
    return facts


def _obstacles_to_merging(references: list[str]) -> list[Finding]:
    """What `graft merge` itself would refuse in a plain average of them."""
    from graft.commands import merge

    found: list[Finding] = []
    models = [{"model": reference, "parameters": {"weight": 1}} for reference in references]
    with as_findings(found, ", ".join(references), "merge"):
        merge.check(merge.MergeConfig.model_validate({"merge_method": "linear", "models": models}))
    return found
