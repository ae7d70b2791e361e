"""`graft inspect`: says what models are, what is wrong with them, and whether they can be merged."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from graft.core.config import Config, ModelRef, as_list
from graft.core.errors import InputError, Problems
from graft.core.storage import Json
from graft.export.diffusion import recognise, suggest_export
from graft.models.checks import Finding, as_findings, weights_to_check
from graft.models.checks.special_tokens import SpecialTokens
from graft.models.checks.structure import spelling_findings, structure_findings, tie_findings
from graft.models.checks.values import check_values
from graft.models.consistency import embedding_count
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.shards import NoModel, is_one_of_several, joined_name
from graft.models.tensor_names import is_recomputed
from graft.models.writing.plan import own_config

_UNREADABLE = ("file", "checksum")
_UNMERGEABLE = (*_UNREADABLE, "merge", "non-finite", "absurd")


class InspectConfig(Config):
    """What to inspect.

    Attributes:
        models: One model, or several to compare.
        quick: Read only headers, configs and tokenizers, and no values.
    """

    models: Annotated[list[ModelRef], BeforeValidator(as_list), Field(min_length=1)]
    quick: bool = False


def inspect(config: InspectConfig) -> Json:
    """Describes and checks models. It writes nothing.

    Returns:
        A description of each of the `models`, and the `findings`, each with its `model`, `kind`, `cause`, `mend` and
        `tensor`. For several models also `mergeable` and, unless `quick`, the `distances` between each pair.

    Raises:
        InputError: A name is not a model at all. A damaged model gives findings instead.
    """
    models: list[Model] = []
    with Problems() as problems:
        for reference in config.models:
            with problems.checking():
                models += _open_parts(reference)
        _check_not_shards(models)
    findings: list[Finding] = []
    result: Json = {"models": [{"model": model.name} | _examine(model, config.quick, findings) for model in models]}
    unreadable = {finding.model for finding in findings if finding.kind in _UNREADABLE}
    readable = [model for model in models if model.name not in unreadable]

    if len(config.models) == 1:
        suggest_export(config.models[0], {name for model in readable for name in model.stored.tensors})
        if not config.quick:
            for part in readable:
                findings += check_values([part])[0]
    else:
        if not config.quick:
            found, distances = check_values(readable)
            findings += found
            result["distances"] = _list_pairs(readable, distances)
        if not unreadable:
            findings += _merge_findings(config.models)
        result["mergeable"] = not any(finding.kind in _UNMERGEABLE for finding in findings)
    return result | {"findings": [asdict(finding) for finding in dict.fromkeys(findings)]}


def _open_parts(reference: str) -> list[Model]:
    """Opens a model or a pipeline's models. It refuses only what is no model at all: `_examine` reports damage."""
    model = open_model(reference)
    try:
        if not model.is_pipeline:
            weights_to_check(model)
    except NoModel:
        raise
    except InputError:
        pass
    return list(model.parts().values())


def _check_not_shards(models: list[Model]) -> None:
    """Refuses the shards of one model, as `folder/*` names them. Their owner wants them joined, not merged."""
    shards = {model.entry for model in models if model.entry and is_one_of_several(model.entry.name)}
    if len(shards) > 1 and len({(shard.parent, joined_name(shard.name)) for shard in shards}) == 1:
        raise InputError("These are shards of one model.", f"Name their folder, {shards.pop().parent}.")


def _examine(model: Model, quick: bool, findings: list[Finding]) -> Json:
    """Returns the model's description, and adds the findings about everything but bad values."""
    description: Json = {}
    with as_findings(findings, model.name, "file"):
        description = _describe(model)
    if not description:
        return description
    fix = "`graft reshard` writes a clean copy. Or delete the files that are out of date."
    findings += [Finding(model.name, "stale-index", warning, fix) for warning in model.warnings]
    special = None
    with as_findings(findings, model.name, "tokenizer"):
        special = SpecialTokens(model)
        description["vocabulary"]["tokens"] = len(special.tokens) if special.tokenizer else None
    has_tokenizer = model.owns_folder and special is not None
    disagreements = list(special.findings()) if special else []
    findings += [*structure_findings(model, has_tokenizer), *disagreements]
    findings += spelling_findings(model, has_tokenizer and not disagreements)
    if not model.is_training_checkpoint:
        findings += tie_findings(model, quick)
        return description

    from graft.weights.training.saved import SavedState

    saved = SavedState(model.folder)
    if not quick:
        findings += [Finding(model.name, "checksum", error.cause, error.mend) for error in saved.damage()]
    return description | {"training": saved.describe()}


def _describe(model: Model) -> Json:
    stored, config = model.stored, own_config(model)
    dtypes: Counter[str] = Counter()
    for tensor in stored.tensors.values():
        dtypes[tensor.dtype] += tensor.size
    family = recognise(stored.tensors)
    names = [*config.architectures, config.diffusers_class, config.model_type, family.name if family else None]
    return {
        "architecture": next(map(str, filter(None, names)), None),
        "parameters": sum(t.size for t in weights_to_check(model).tensors.values() if not is_recomputed(t.name)),
        "tensors": len(stored.tensors),
        "dtypes": dict(dtypes.most_common()),
        "bytes": sum(tensor.nbytes for tensor in stored.tensors.values()),
        "shards": {file.name: file.size for file in stored.files},
        "vocabulary": {"rows": embedding_count(stored.tensors, config), "tokens": None},
    }


def _list_pairs(models: list[Model], distances: np.ndarray) -> list[Json]:
    pairs = []
    for k, second in enumerate(models):
        for i, first in enumerate(models[:k]):
            distance = round(float(distances[i, k]), 6) if math.isfinite(distances[i, k]) else None
            pairs.append({"models": [first.name, second.name], "distance": distance})
    return pairs


def _merge_findings(references: list[str]) -> list[Finding]:
    """Returns what `graft merge` itself would refuse in a plain average of the models."""
    from graft.commands import merge

    findings: list[Finding] = []
    models = [{"model": reference, "parameters": {"weight": 1}} for reference in references]
    with as_findings(findings, ", ".join(references), "merge"):
        merge.check(merge.MergeConfig.model_validate({"merge_method": "linear", "models": models}))
    return findings
