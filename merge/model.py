"""A merge as a `Model`, which any command can read although it was never written."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from tempfile import TemporaryDirectory

from upath import UPath

from graft.core.config import canonical_settings, map_refs
from graft.core.errors import InputError
from graft.core.fingerprint import digest
from graft.core.storage import is_file, locate
from graft.merge.config import SAFE_KEYS, MergeConfig
from graft.merge.config_files import read_merges
from graft.merge.engine.on_demand import MergedWeights
from graft.merge.engine.statistics import Statistics
from graft.merge.plan import MergePlan, plan_merge
from graft.merge.report import model_card
from graft.models.folder import Model
from graft.models.lookup import MERGE_SUFFIXES
from graft.models.writing.folder import file_digest, finish_folder
from graft.weights.reader import Checkpoint

_folders: dict[str, TemporaryDirectory[str]] = {}  # by their content. Paths into them are in use until the process ends


@dataclass(frozen=True, kw_only=True)
class MergedModel(Model):
    """Its `folder` is a temporary one, with the config and the side files. Weights are computed as they are read."""

    settings: MergeConfig = field(hash=False)  # its lists have no hash
    plan: MergePlan = field(compare=False, repr=False)
    statistics: Statistics | None = field(default=None, compare=False, repr=False)

    @property
    def made_from(self) -> tuple[str, Sequence[Model]]:
        numbered = map_refs(self.settings, "model", lambda reference: str(self.plan.inputs.index[reference]))
        settings = {key: value for key, value in canonical_settings(numbered).items() if key not in SAFE_KEYS}
        return digest(json.dumps(settings)), self.plan.inputs.models

    def download(self) -> None:
        for model in self.plan.inputs.models:
            model.download()
        self._opened.clear()

    def kept_locally(self) -> "MergedModel":
        if not any(weights.remote_bytes for weights in self.plan.inputs.weights):
            return self
        inputs = replace(self.plan.inputs, models=[model.kept_locally() for model in self.plan.inputs.models])
        return replace(self, plan=replace(self.plan, inputs=inputs))

    def _open_stored(self) -> Checkpoint:
        inputs = self.plan.inputs
        if any(weights.remote_bytes for weights in inputs.weights):  # they may have been downloaded since the planning
            inputs = replace(inputs)
        fingerprint = digest(self.made_from[0], *(weights.fingerprint for weights in inputs.weights))
        return MergedWeights(
            self.plan.tensors, inputs.weights, inputs.names, self.settings, fingerprint, self.statistics
        )


def merged_model(name: str, config: MergeConfig, plan: MergePlan, pinned: str | None = None) -> MergedModel:
    """Returns the model that `plan` describes. It reads no weights."""
    card = model_card(config, plan.inputs, []) if config.write_model_card else None
    files = [f"{name} {file_digest(file)}" for name, file in plan.files.items()]
    content = digest(json.dumps([plan.config.to_json(), card and card.to_json(), files]))
    if content not in _folders:
        folder = TemporaryDirectory(prefix="graft-merge-")
        finish_folder(locate(folder.name), [], plan.files, plan.config or None, card=card)
        _folders.setdefault(content, folder)
    return MergedModel(name, pinned or name, locate(_folders[content].name), settings=config, plan=plan)


def open_merge(name: str, path: UPath) -> MergedModel:
    """Opens the merge that a mergekit file describes. `lookup.open_model` calls this."""
    config = _read_one(path, [])
    return merged_model(name, config, plan_merge(config, {}), str(path))


def _read_one(path: UPath, readers: list[str]) -> MergeConfig:
    """Reads the file's merge, and refuses it if it reads itself through any chain of files."""
    place = os.path.realpath(str(path))
    if place in readers:
        raise InputError(f"{path} merges itself.", "Name other models in it.")
    config, *others = read_merges(path)
    if others:
        cause = f"{path} holds several merges, and only a file of one stands for a model."
        raise InputError(cause, f"Write the model first, with `graft merge {path} OUT`.")
    for base in dict.fromkeys(reference.partition("+")[0] for reference in config.references()):
        if base.endswith(MERGE_SUFFIXES) and is_file(locate(base)):
            _read_one(locate(base), [*readers, place])
    return config.model_copy(update={"check": None})
