"""The output's account of itself: its recipe and its model card."""

import json
import re

import yaml

from graft import __version__
from graft.core.storage import Json
from graft.merge.config import MergeConfig, MergekitConfig
from graft.merge.inputs import Inputs
from graft.models.folder import Model


def recipe_text(config: MergeConfig, donors: Inputs) -> str:
    """mergekit's keys, those of graft's that change the weights, and then what each model's name stood for."""
    keys = {
        *MergekitConfig.model_fields,
        "seed",
        "on_bad_donor",
        "absurd_ratio",
        "unshared_tensors",
        "truncate_embeddings",
    }
    keys |= {"allow_token_clash", "allow_mixed_architectures"}
    settings = config.model_dump(mode="json", include=keys, exclude_unset=True)
    settings = {"merge_method": config.merge_method} | settings
    revisions = [
        f"# {json.dumps(name, ensure_ascii=False)}: {_revision(model)}\n"
        for name, model in zip(donors.names, donors.models, strict=True)
    ]
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True) + "\n" + "".join(revisions)


def model_card(config: MergeConfig, donors: Inputs, skipped: list[Json]) -> str:
    pairs = list(zip(donors.names, donors.models, strict=True))
    on_hub = [model.pinned.partition("@")[0] for model in donors.models[: donors.num_merged] if model.snapshot]
    front: Json = {"base_model": on_hub, "base_model_relation": "merge"} if on_hub else {}
    front |= {"library_name": "transformers"} if donors.configs[0] else {}
    recipe = recipe_text(config, donors)
    lines = [
        f"---\n{yaml.safe_dump(front | {'tags': ['merge', 'graft']}, sort_keys=False)}---\n",
        f"# {_code(config.name) if config.name else 'A merged model'}\n",
        f"Made by graft {__version__} with the {_code(config.merge_method)} method, from these models:\n",
        *(f"- {_code(name)}: {_code(_revision(model))}" for name, model in pairs),
    ]
    if skipped:
        lines.append("\nThese tensors were damaged, and were left out:\n")
        lines += [f"- {_code(each['tensor'])} of {_code(each['model'])} holds {each['problem']}" for each in skipped]
    fence = "``" + _longer_run(recipe)
    return "\n".join([*lines, f"\n## Recipe\n\n{fence}yaml\n{recipe}{fence}\n"])


def _revision(model: Model) -> str:
    return model.pinned if model.on_hub else f"fingerprint {model.weights.fingerprint}"


def _code(text: str) -> str:
    """Markdown reads nothing inside a code span, so a name stays text."""
    ticks = _longer_run(text)
    gap = " " * (len(ticks) > 1)
    return f"{ticks}{gap}{' '.join(text.splitlines())}{gap}{ticks}"


def _longer_run(text: str) -> str:
    return "`" + max(re.findall("`+", text), default="")
