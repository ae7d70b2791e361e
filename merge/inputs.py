"""The models that a merge reads."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from graft.core.errors import Problems
from graft.core.storage import Json, is_file
from graft.merge.config import MergekitConfig
from graft.models.folder import Model
from graft.models.lookup import open_model

OPENED_AT_ONCE = 8  # remote headers are mostly waiting


@dataclass(frozen=True)
class Inputs:
    """Each distinct model once. The inputs come first, and the first of all lends its config."""

    models: list[Model]
    names: list[str]
    configs: list[Json]  # {} for a bare file
    num_merged: int
    index: dict[str, int]  # by reference

    def listed(self, indices: list[int], most: int = 3) -> str:
        more = f" and {len(indices) - most} more" * (len(indices) > most)
        return ", ".join(self.names[i] for i in indices[:most]) + more


def open_inputs(recipe: MergekitConfig, pins: Mapping[str, str]) -> Inputs:
    """Reads configs and headers. `pins` holds what an earlier attempt found each reference to mean."""

    def opened(reference: str) -> Model:
        model = open_model(pins.get(reference, reference))
        _ = model.weights
        return model

    models: list[Model] = []
    names, configs, index, seen = [], [], {}, {}
    with ThreadPoolExecutor(OPENED_AT_ONCE) as pool, Problems() as problems:
        for reference, future in [(reference, pool.submit(opened, reference)) for reference in recipe.references()]:
            with problems.checking():
                model = future.result()
                identity = reference if reference.startswith("@") else model.pinned  # a stand-in is not its original
                if identity not in seen:
                    configs.append({} if is_bare(model) else model.raw_config)
                    seen[identity] = len(models)
                    models.append(model)
                    names.append(reference)
                index[reference] = seen[identity]
    return Inputs(models, names, configs, len({index[reference] for reference in recipe.inputs()}), index)


def is_bare(model: Model) -> bool:
    """A lone file of tensors, as diffusion models come. Files that lie beside it are not its own."""
    named_alone = model.entry is not None and not model.entry.name.startswith(("model.safetensors", "pytorch_model."))
    return named_alone or not is_file(model.file("config.json"))
