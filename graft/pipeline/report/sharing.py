"""Takes local paths out of a report, which is meant to be shared."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from graft.models.card.names import public_label
from graft.pipeline.recipes.folder import RunFolder
from graft.pipeline.recipes.stages import EvalStage, stage_named
from graft.weights.hub.snapshot import is_hub_id


def without_local_paths(value: Any, folder: RunFolder) -> Any:
    """Returns a JSON value with each local model called by its folder's name, and the run's own paths made relative."""
    scored = (stage.config for stage in folder.recipe.stages.values() if isinstance(stage, EvalStage))
    labels = {name: public_label(name) for config in scored for name in (*config.text, *config.tasks)}
    return renamed(value, labels | _short_names(folder) | {str(folder.path / "name").removesuffix("name"): ""})


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """Returns a JSON value with these names replaced, wherever they stand in its keys and texts."""
    names = {name: new for name, new in names.items() if new != name}
    if not names:
        return value
    paths = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

    def shorten(item: Any) -> Any:
        if isinstance(item, dict):
            return {shorten(key): shorten(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [shorten(inner) for inner in item]
        return paths.sub(lambda found: names[found[0]], item) if isinstance(item, str) else item

    return shorten(value)


def _short_names(folder: RunFolder) -> dict[str, str]:
    """Names each model that has a path in it. Those that would get the same name are numbered."""
    names, taken = {}, Counter[str]()
    for model in dict.fromkeys(model for stage in folder.recipe.stages.values() for model in stage.models):
        parts = [model] if os.path.exists(model) else model.split("+")
        short = "+".join(map(_short_name, parts))
        taken[short] += 1
        if short != model:
            names[model] = short if taken[short] == 1 else f"{short} ({taken[short]})"
    return names


def _short_name(part: str) -> str:
    if stage_named(part) or (is_hub_id(part) and not os.path.exists(part)):
        return part
    return os.path.basename(os.path.normpath(part))
