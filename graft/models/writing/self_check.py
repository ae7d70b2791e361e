"""Checks a model that graft is about to write, as `graft inspect` would check it afterwards."""

import json
from collections.abc import Iterable

from upath import UPath

from graft.core.errors import Problems
from graft.core.storage import Json, read_json
from graft.models.config import CONFIG_FILE, ModelConfig
from graft.models.consistency import Mismatch, find_mismatches
from graft.models.folder import Model
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.writing.side_files import Files, content
from graft.weights.header import Tensor

_NAME = "the model"


def check_output(tensors: Iterable[Tensor], files: Files, config: ModelConfig) -> None:
    """Refuses a model whose tensors, side files and config would disagree. Call it on the plan, before any work."""
    with Problems() as problems:
        for mismatch in output_mismatches(tensors, files, config):
            problems.add(f"The output would not work. {mismatch.cause}", mismatch.fix)


def output_mismatches(tensors: Iterable[Tensor], files: Files, config: ModelConfig) -> list[Mismatch]:
    """Returns the mismatches of a planned model. Bare weights, with no config, have none."""
    if not config:
        return []
    return find_mismatches({tensor.name: tensor for tensor in tensors}, config, _PlannedFiles(files))


def model_in(files: Files, folder: str) -> tuple[Files, ModelConfig]:
    """Returns the files and the config of the model in one subfolder of an output, or in the output itself for ""."""
    prefix = f"{folder}/" if folder else ""
    own = {name.removeprefix(prefix): file for name, file in files.items() if name.startswith(prefix)}
    return own, ModelConfig(_settings(own, CONFIG_FILE), prefix + CONFIG_FILE)


def _settings(files: Files, name: str) -> Json:
    file = files.get(name, b"{}")
    return json.loads(file) if isinstance(file, bytes) else read_json(file)


class _PlannedFiles(TokenizerFiles):
    """The tokenizer of a model that is not written yet."""

    def __init__(self, files: Files) -> None:
        super().__init__(Model(_NAME, _NAME, UPath()))
        self.files = files

    def has(self, name: str) -> bool:
        return name in self.files

    def read(self, name: str) -> bytes:
        return content(self.files[name])

    def read_json(self, name: str) -> Json:
        return _settings(self.files, name)
